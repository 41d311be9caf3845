// Shared memory, and the race detector that watches it and global memory.
#pragma once

#include <cstddef>

namespace emulator {

constexpr int kPoison = 0xff;  // A NaN in every floating-point type, and -1 as an index.

enum class Access { kRead, kWrite, kAtomic };

void begin_launch(size_t shared_bytes);
void begin_block();
void pass_block_barrier();
void pass_warp_barrier();

bool is_shared(const void* address);

// Fails the launch if the access is not aligned to its size, and counts it if it `is_made`, from `place` in the code.
void note_vector(const void* place, const void* address, int bytes, bool is_made = true);

// Fails the launch if the running thread's access leaves shared memory, or races with an earlier access.
void note_access(const void* address, size_t bytes, Access access);

}  // namespace emulator

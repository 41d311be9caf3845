// Counts the work of each launch, where FUSEDOPS_EMULATOR_COUNTS names a file to add a line of JSON to.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace emulator {

extern bool counting;

// An access of the running lane. `place` is its address in the code. The host compiler may split a vector access, so
// plain ones that lie within one are passed over.
void count_access(const void* place, const void* address, size_t bytes, bool is_vector);
void count_mma();

// The warp's lanes have all stopped. Their nth accesses from one place were one instruction.
void count_instructions();

// Reads of the kernel's `arguments`, on the host's stack, are not counted.
void begin_counts(const void* arguments);
void end_counts(const cudaLaunchConfig_t& config);

}  // namespace emulator

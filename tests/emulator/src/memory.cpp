// Kernels are compiled with -fsanitize=thread but not linked to ThreadSanitizer: the compiler's hooks, at the end of
// this file, report every load and store here instead. A race is then found from what the barriers order, whatever
// order the threads happened to run in.
//
// A clock ticks at each block's start and at each barrier. Each 2-byte granule of memory has a stamp for its last
// write and one for the reads since. An access races with a stamp that no barrier separates it from.
#include "memory.h"

#include <emulated_ptx.h>

#include <algorithm>
#include <array>
#include <unordered_map>

#include "counts.h"
#include "scheduler.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

namespace emulator {
namespace {

constexpr size_t kGranule = 2;
constexpr size_t kPage = 1024;
constexpr size_t kMaxSharedBytes = 256 << 10;

// The smallest group that holds all the threads a stamp stands for.
enum class Scope : uint8_t { kThread, kWarp, kBlock, kGrid };

struct Stamp {
  uint32_t tick;  // 0: never.
  uint16_t rank;
  Scope scope;
  bool atomic;
};

struct Granule {
  Stamp write;
  Stamp read;
};

uint32_t now = 0;
uint32_t block_start = 0;
uint32_t last_block_barrier = 0;

// Shared memory has an unused margin on each side, in which a stray access is recognised.
alignas(128) unsigned char shared_region[3 * kMaxSharedBytes];
unsigned char* const shared = shared_region + kMaxSharedBytes;
size_t shared_bytes = 0;
Granule shared_granules[kMaxSharedBytes / kGranule];

using Page = std::array<Granule, kPage / kGranule>;
std::unordered_map<uintptr_t, Page> global_pages;
std::array<std::pair<uintptr_t, Page*>, 256> recent_pages;

Granule& global_granule(uintptr_t address) {
  const uintptr_t number = address / kPage;
  auto& recent = recent_pages[number % recent_pages.size()];
  if (recent.first != number || recent.second == nullptr) {
    recent = {number, &global_pages[number]};
  }
  return (*recent.second)[address % kPage / kGranule];
}

// kThread if the stamp is ordered before the running thread's next access; else the group within which they race.
inline Scope conflict(Stamp stamp, int rank) {
  if (stamp.tick == 0) {
    return Scope::kThread;
  }
  if (stamp.tick < block_start || stamp.scope == Scope::kGrid) {
    return Scope::kGrid;
  }
  if (stamp.tick < last_block_barrier) {
    return Scope::kThread;
  }
  if (stamp.scope == Scope::kBlock || stamp.rank / kWarpSize != rank / kWarpSize) {
    return Scope::kBlock;
  }
  // A warp runs alone between block barriers, so any tick since the stamp was its own __syncwarp.
  return stamp.tick < now || (stamp.scope == Scope::kThread && stamp.rank == rank) ? Scope::kThread : Scope::kWarp;
}

[[noreturn]] void fail_race(const void* address, Access access, const char* earlier, Scope scope) {
  const char* verb = access == Access::kRead ? "reads" : "writes";
  const char* other = scope == Scope::kGrid    ? "another block in the same launch"
                      : scope == Scope::kBlock ? "another warp with no __syncthreads between"
                                               : "another lane with no __syncwarp between";
  if (is_shared(address)) {
    fail("race: %s shared byte %td, %s by %s", verb, static_cast<const unsigned char*>(address) - shared, earlier,
         other);
  }
  fail("race: %s global address %p, %s by %s", verb, address, earlier, other);
}

template <Access Kind>
inline void visit(Granule& granule, const void* address, int rank) {
  const Scope with_write = conflict(granule.write, rank);
  if (with_write != Scope::kThread && !(Kind == Access::kAtomic && granule.write.atomic)) {
    fail_race(address, Kind, "written", with_write);
  }
  const Scope with_read = conflict(granule.read, rank);
  if (Kind == Access::kRead) {
    granule.read = {now, static_cast<uint16_t>(rank), with_read, false};
  } else if (with_read != Scope::kThread) {
    fail_race(address, Kind, "read", with_read);
  } else {
    granule.write = {now, static_cast<uint16_t>(rank), with_write, Kind == Access::kAtomic};
  }
}

// The granules of one access nearly always have the same past, and so get the same stamp.
template <Access Kind, class GranuleAt>
inline void visit_each(const void* address, size_t bytes, const GranuleAt& granule_at) {
  constexpr Stamp Granule::* kStamp = Kind == Access::kRead ? &Granule::read : &Granule::write;
  Granule& first = granule_at(0);
  const Granule past = first;
  visit<Kind>(first, address, running->rank);
  const Stamp stamp = first.*kStamp;
  for (size_t byte = kGranule; byte < bytes; byte += kGranule) {
    Granule& granule = granule_at(byte);
    if (std::memcmp(&granule, &past, sizeof(Granule)) == 0) {
      granule.*kStamp = stamp;
    } else {
      visit<Kind>(granule, address, running->rank);
    }
  }
}

template <Access Kind>
void note(const void* address, size_t bytes) {
  if (bytes == 0) {
    return;
  }
  // Two threads may write the two bytes of a granule, so single bytes count as reads.
  if (Kind == Access::kWrite && bytes == 1) {
    note<Access::kRead>(address, bytes);
  } else if (is_shared(address)) {
    const ptrdiff_t offset = static_cast<const unsigned char*>(address) - shared;
    if (offset < 0 || offset + bytes > shared_bytes) {
      fail("out of bounds: %zu bytes at byte %td of %zu bytes of shared memory", bytes, offset, shared_bytes);
    }
    visit_each<Kind>(address, bytes,
                     [&](size_t byte) -> Granule& { return shared_granules[(offset + byte) / kGranule]; });
  } else {
    const auto start = reinterpret_cast<uintptr_t>(address);
    visit_each<Kind>(address, bytes, [&](size_t byte) -> Granule& { return global_granule(start + byte); });
  }
}

// Locals are private to their thread, and the host code of a .cu file is not a kernel.
template <Access Kind>
[[gnu::always_inline]] inline void hook(const void* address, size_t bytes) {
  if (!Fiber::is_on_a_stack(address) && Fiber::is_on_a_stack(__builtin_frame_address(0))) {
    note<Kind>(address, bytes);
    if (counting && bytes > 0) {
      count_access(__builtin_return_address(0), address, bytes, false);
    }
  }
}

}  // namespace

void begin_launch(size_t bytes) {
  now = 0;
  shared_bytes = bytes;
  global_pages.clear();
  recent_pages.fill({});
#if defined(__SANITIZE_ADDRESS__)
  ASAN_POISON_MEMORY_REGION(shared_region, sizeof(shared_region));
  ASAN_UNPOISON_MEMORY_REGION(shared, bytes);
#endif
}

void begin_block() {
  block_start = last_block_barrier = ++now;
  std::memset(shared, kPoison, shared_bytes);
  std::fill_n(shared_granules, (shared_bytes + kGranule - 1) / kGranule, Granule{});
}

void pass_block_barrier() { last_block_barrier = ++now; }

void pass_warp_barrier() { ++now; }

bool is_shared(const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared_region) < sizeof(shared_region);
}

void note_access(const void* address, size_t bytes, Access access) {
  access == Access::kRead ? note<Access::kRead>(address, bytes) : note<Access::kWrite>(address, bytes);
}

void note_atomic(const void* address, size_t bytes) {
  note_vector(__builtin_return_address(0), address, bytes);
  note<Access::kAtomic>(address, bytes);
}

void note_vector(const void* place, const void* address, int bytes, bool is_made) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) {
    fail("misaligned address: %p is not a multiple of %d", address, bytes);
  }
  if (counting && is_made) {
    count_access(place, address, bytes, true);
  }
}

#define EMULATOR_HOOKS(prefix, bytes)                                                    \
  void prefix##read##bytes(const void* address) { hook<Access::kRead>(address, bytes); } \
  void prefix##write##bytes(const void* address) { hook<Access::kWrite>(address, bytes); }

extern "C" {
EMULATOR_HOOKS(__tsan_, 1)
EMULATOR_HOOKS(__tsan_, 2)
EMULATOR_HOOKS(__tsan_, 4)
EMULATOR_HOOKS(__tsan_, 8)
EMULATOR_HOOKS(__tsan_, 16)
EMULATOR_HOOKS(__tsan_unaligned_, 2)
EMULATOR_HOOKS(__tsan_unaligned_, 4)
EMULATOR_HOOKS(__tsan_unaligned_, 8)
EMULATOR_HOOKS(__tsan_unaligned_, 16)
void __tsan_read_range(const void* address, size_t bytes) { hook<Access::kRead>(address, bytes); }
void __tsan_write_range(const void* address, size_t bytes) { hook<Access::kWrite>(address, bytes); }
void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  hook<Access::kRead>(from, bytes);
  hook<Access::kWrite>(to, bytes);
  return std::memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }
void* __tsan_memset(void* to, int value, size_t bytes) {
  hook<Access::kWrite>(to, bytes);
  return std::memset(to, value, bytes);
}
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_read(void**) {}
void __tsan_vptr_update(void**, void*) {}
char __tsan_atomic8_load(const char* guard, int) { return __atomic_load_n(guard, __ATOMIC_ACQUIRE); }  // Of a static.
}

}  // namespace emulator

void fusedops::cuda::ptx::expect_aligned(const void* address, int alignment) {
  emulator::note_vector(__builtin_return_address(0), address, alignment);
}

unsigned char* fusedops::cuda::ptx::shared_memory() { return emulator::shared; }

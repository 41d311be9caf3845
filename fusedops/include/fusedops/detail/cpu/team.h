// Threads that go through a series of phases together, each phase cut into one slice per member.
//
// A plain barrier would hang, since a thread pool need not run its tasks at the same time. So a slice is claimed
// rather than owned: each member takes its own, which keeps its data in its cache, and then any whose member is
// absent or slow. A member thus only ever waits for work that a running thread has begun.
#pragma once

#include <atomic>
#include <cstdint>

#include <fusedops/detail/cpu/function_ref.h>
#include <fusedops/detail/shared/portable.h>

namespace fusedops::cpu {

// A line each, so that watching one count does not slow the writing of another. 128 bytes covers paired-line prefetch.
struct SliceProgress {
  alignas(128) std::atomic<int64_t> claimed{0};
  alignas(128) std::atomic<int64_t> finished{0};
  std::atomic<bool> attended{false};
};

// Every member calls this with the same fresh `slices`. Between them they call body(phase, slice) once for each pair,
// and each phase sees all that earlier ones wrote. If the body throws, the other members still finish.
FUSEDOPS_PART(threads)
void run_in_team(SliceProgress* slices, int members, int member, int64_t phases, FunctionRef<void(int64_t, int)> body);

}  // namespace fusedops::cpu

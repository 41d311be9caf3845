#include "cpu/gru/team.h"

#include <thread>

namespace fusedops::gru {
namespace {

// Some tens of microseconds. A member that is later than that has probably lost its core.
constexpr int kPatientSpins = 1024;

void pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

void run_in_team(SliceProgress* slices, int members, int member, int64_t phases,
                 cpu::FunctionRef<void(int64_t, int)> body) {
  slices[member].attended.store(true, std::memory_order_relaxed);
  for (int64_t phase = 0; phase < phases; ++phase) {
    for (int turn = 0; turn < members; ++turn) {
      const int index = (member + turn) % members;
      SliceProgress& slice = slices[index];
      for (int64_t spins = 0; slice.finished.load(std::memory_order_acquire) <= phase; ++spins) {
        const bool impatient = spins >= kPatientSpins;
        const bool may_claim = index == member || impatient || !slice.attended.load(std::memory_order_relaxed);
        int64_t unclaimed = phase;
        if (may_claim && slice.claimed.compare_exchange_strong(unclaimed, phase + 1, std::memory_order_relaxed)) {
          body(phase, index);
          slice.finished.store(phase + 1, std::memory_order_release);
          break;
        }
        if (impatient) {
          std::this_thread::yield();
        } else {
          pause();
        }
      }
    }
  }
}

}  // namespace fusedops::gru

#include <fusedops/detail/cpu/team.h>

#include <thread>

namespace fusedops::cpu {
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

// Finishes a slice's phase even when its body throws, or the others would wait for ever.
struct Finisher {
  SliceProgress& slice;
  int64_t phase;

  ~Finisher() { slice.finished.store(phase + 1, std::memory_order_release); }
};

}  // namespace

void run_in_team(SliceProgress* slices, int members, int member, int64_t phases, FunctionRef<void(int64_t, int)> body) {
  for (int64_t phase = 0; phase < phases; ++phase) {
    for (int turn = 0; turn < members; ++turn) {
      const int index = (member + turn) % members;
      SliceProgress& slice = slices[index];
      for (int64_t spins = 0; slice.finished.load(std::memory_order_acquire) <= phase; ++spins) {
        const bool impatient = spins >= kPatientSpins;
        const bool may_claim = index == member || impatient || !slice.attended.load(std::memory_order_relaxed);
        int64_t unclaimed = phase;
        if (may_claim && slice.claimed.compare_exchange_strong(unclaimed, phase + 1, std::memory_order_relaxed)) {
          // Nobody waits again for a member that was late, until it is back.
          slice.attended.store(index == member, std::memory_order_relaxed);
          const Finisher finisher = {slice, phase};
          body(phase, index);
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

}  // namespace fusedops::cpu

// Cooperative threads of control, one for each thread of a block.
#pragma once

#include <cstddef>
#include <cstdint>

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace emulator {

constexpr int kMaxThreads = 1024;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kStackBytes = 2 << 20;  // with its red zones, one frame of a long function's kernel takes 280 KiB
#else
constexpr size_t kStackBytes = 256 << 10;
#endif

class Fiber {
 public:
  // Makes the next switch to this fiber run `entry`, which must not return, on stack number `stack`.
  void restart(int stack, void (*entry)());
  // Suspends this fiber, which must be the running one. A Fiber that was never restarted is the host thread.
  void switch_to(Fiber& next);

  static bool is_on_a_stack(const void* address) {
    return reinterpret_cast<uintptr_t>(address) - stacks_ < kMaxThreads * kStackBytes;
  }

 private:
  static void start();
  void finish_switch();

  static inline uintptr_t stacks_ = 0;
#if defined(__x86_64__)
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_;
#endif
  void (*entry_)() = nullptr;
  const void* stack_bottom_ = nullptr;
  size_t stack_bytes_ = 0;
  void* sanitizer_state_ = nullptr;
};

}  // namespace emulator

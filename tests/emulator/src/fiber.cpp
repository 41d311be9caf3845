#include "fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#if defined(__x86_64__)
// swapcontext makes a system call for the signal mask, and costs a hundred times as much as this.
extern "C" void emulator_switch_stacks(void** save, void* load);
asm(R"(
  .pushsection .text
  .hidden emulator_switch_stacks
  .globl emulator_switch_stacks
  .type emulator_switch_stacks, @function
emulator_switch_stacks:
  .irp name, rbx, rbp, r12, r13, r14, r15
  pushq %\name
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbp, rbx
  popq %\name
  .endr
  ret
  .popsection
)");
#endif

namespace emulator {
namespace {

Fiber* leaving = nullptr;
Fiber* entering = nullptr;

// Address space only: a page is backed once a kernel touches it. Each stack has a guard page at its bottom.
uintptr_t map_stacks() {
  void* memory = mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    throw std::bad_alloc();
  }
  for (int stack = 0; stack < kMaxThreads; ++stack) {
    mprotect(static_cast<char*>(memory) + stack * kStackBytes, getpagesize(), PROT_NONE);
  }
  return reinterpret_cast<uintptr_t>(memory);
}

}  // namespace

void Fiber::restart(int stack, void (*entry)()) {
  if (stacks_ == 0) {
    stacks_ = map_stacks();
  }
  char* bottom = reinterpret_cast<char*>(stacks_ + stack * kStackBytes);
  entry_ = entry;
  stack_bottom_ = bottom;
  // Staggered, or the tops of all stacks would share one cache set.
  stack_bytes_ = kStackBytes - stack % 32 * 1088;
#if defined(__x86_64__)
#if defined(__SANITIZE_ADDRESS__)
  if (stack_pointer_ != nullptr) {  // Frames that never returned have left their red zones behind.
    ASAN_UNPOISON_MEMORY_REGION(stack_pointer_, bottom + stack_bytes_ - static_cast<char*>(stack_pointer_));
  }
#endif
  // From the top: a null return address for start(), start() itself, and six saved registers.
  void** top = reinterpret_cast<void**>(bottom + stack_bytes_);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(&start);
  stack_pointer_ = top - 8;
#else
  getcontext(&context_);
  context_.uc_stack.ss_sp = bottom;
  context_.uc_stack.ss_size = stack_bytes_;
  makecontext(&context_, &start, 0);
#endif
}

void Fiber::start() {
  entering->finish_switch();
  entering->entry_();
}

void Fiber::switch_to(Fiber& next) {
  leaving = this;
  entering = &next;
#if defined(__SANITIZE_ADDRESS__)
  __sanitizer_start_switch_fiber(&sanitizer_state_, next.stack_bottom_, next.stack_bytes_);
#endif
#if defined(__x86_64__)
  emulator_switch_stacks(&stack_pointer_, next.stack_pointer_);
#else
  swapcontext(&context_, &next.context_);
#endif
  finish_switch();
}

void Fiber::finish_switch() {
#if defined(__SANITIZE_ADDRESS__)
  __sanitizer_finish_switch_fiber(sanitizer_state_, &leaving->stack_bottom_, &leaving->stack_bytes_);
#endif
}

}  // namespace emulator

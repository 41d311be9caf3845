#include <fusedops/detail/cpu/scratch.h>

#include <pthread.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#include <fusedops/detail/cpu/huge_pages.h>
#include <fusedops/detail/shared/portable.h>

namespace fusedops::cpu {
namespace {

using fusedops::detail::kHugePageBytes;

constexpr size_t kCacheLineBytes = 64;
constexpr size_t kPageBytes = 4096;

// What a thread may hold between calls. Under AddressSanitizer nothing is reused, so that every array has exact bounds.
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kKeptBytes = 0;
#else
constexpr size_t kKeptBytes = size_t{32} << 20;
#endif

struct Block {
  std::shared_ptr<char> data;
  size_t bytes = 0;
};

// blocks[i] serves the i-th of the arrays that are alive at once.
struct Stack {
  std::vector<Block> blocks;
  size_t depth = 0;
  size_t bytes = 0;

  void release(Block& block) {
    bytes -= block.bytes;
    block = {};
  }
};

thread_local Stack stack;

Block allocate_aligned(size_t bytes, size_t alignment) {
  void* data = nullptr;
  if (posix_memalign(&data, alignment, bytes) != 0) {
    throw std::bad_alloc();
  }
  fusedops::detail::prefer_huge_pages(data, bytes);
  return {std::shared_ptr<char>(static_cast<char*>(data), [](char* memory) { std::free(memory); }), bytes};
}

// Cuts the arrays of all threads out of common huge pages, each of which lives as long as any of its arrays. A page for
// every array would hold several MiB for each thread, mostly unused.
class PageCutter {
 public:
  // Never destroyed, since other threads may still be at work when the process exits.
  static PageCutter& instance() {
    static PageCutter* const cutter = new PageCutter;
    return *cutter;
  }

  Block cut(size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (page_.bytes - used_ < bytes) {
      page_ = allocate_aligned(kHugePageBytes, kHugePageBytes);
      used_ = 0;
    }
    return {{page_.data, page_.data.get() + std::exchange(used_, used_ + bytes)}, bytes};
  }

 private:
  // A child must not inherit the lock from a thread that it does not have.
  PageCutter() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  std::mutex mutex_;
  Block page_;
  size_t used_ = 0;
};

Block allocate(size_t bytes) {
  // An array that fills much of the L2 cache lies in huge pages: it then maps evenly onto the sets.
  if (kKeptBytes == 0 || bytes < kHugePageBytes / 8) {
    return allocate_aligned(bytes, kCacheLineBytes);
  }
  if (bytes <= kHugePageBytes / 2) {
    return PageCutter::instance().cut(round_up(bytes, kPageBytes));
  }
  return allocate_aligned(round_up(bytes, kHugePageBytes), kHugePageBytes);
}

void* push(size_t bytes) {
  if (stack.depth == stack.blocks.size()) {
    stack.blocks.emplace_back();
  }
  Block& block = stack.blocks[stack.depth];
  if (block.bytes < bytes) {
    stack.release(block);
    block = allocate(bytes);
    stack.bytes += block.bytes;
  }
  ++stack.depth;
  return block.data.get();
}

void pop() {
  --stack.depth;
  if (stack.bytes > kKeptBytes) {
    stack.release(stack.blocks[stack.depth]);
  }
}

struct StackFunctions {
  void* (*push)(size_t bytes);
  void (*pop)();
};

constexpr StackFunctions kOwnStack = {push, pop};
const StackFunctions* stack_in_use = &kOwnStack;

}  // namespace

void* detail::push_scratch(size_t bytes) { return stack_in_use->push(bytes); }

void detail::pop_scratch() { stack_in_use->pop(); }

// Each library has a copy of this file. The loader hands them all one slot, so that they use the first one's stacks.
extern "C" __attribute__((visibility("default"))) void fusedops_plugin_share_scratch(const void** slot) {
  if (*slot == nullptr) {
    *slot = &kOwnStack;
  }
  stack_in_use = static_cast<const StackFunctions*>(*slot);
}

}  // namespace fusedops::cpu

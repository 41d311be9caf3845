#include "cpu/common/scratch.h"

#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "common/portable.h"

namespace fusedops::cpu {
namespace {

constexpr size_t kCacheLineBytes = 64;
constexpr size_t kHugePageBytes = size_t{2} << 20;

// What a thread may hold between calls. Under AddressSanitizer nothing is reused, so that every array has exact bounds.
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kKeptBytes = 0;
#else
constexpr size_t kKeptBytes = size_t{16} << 20;
#endif

struct Free {
  void operator()(void* data) const { std::free(data); }
};

struct Block {
  std::unique_ptr<void, Free> data;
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

Block allocate(size_t bytes) {
  // An array that fills much of the L2 cache gets whole huge pages: it then maps evenly onto the sets.
  const bool huge = kKeptBytes > 0 && bytes >= kHugePageBytes / 8;
  const size_t size = huge ? round_up(bytes, kHugePageBytes) : bytes;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePageBytes : kCacheLineBytes, size) != 0) {
    throw std::bad_alloc();
  }
  prefer_huge_pages(data, size);
  return {std::unique_ptr<void, Free>(data), size};
}

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t begin = round_up(reinterpret_cast<uintptr_t>(data), kHugePageBytes);
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) / kHugePageBytes * kHugePageBytes;
  if (begin < end) {
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // only advice: a refusal changes no result
  }
#endif
}

void* detail::push_scratch(size_t bytes) {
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

void detail::pop_scratch() {
  --stack.depth;
  if (stack.bytes > kKeptBytes) {
    stack.release(stack.blocks[stack.depth]);
  }
}

}  // namespace fusedops::cpu

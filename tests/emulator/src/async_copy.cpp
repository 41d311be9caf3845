// cp.async at its least forgiving: the destination is poisoned when the copy is issued, and the data arrives only
// when the issuing thread waits for it.
#include "async_copy.h"

#include <emulated_ptx.h>

#include <vector>

#include "memory.h"
#include "scheduler.h"

namespace emulator {
namespace {

constexpr int kCopyBytes = 16;

struct Copy {
  void* destination;
  const void* source;
  int bytes;
  int group;
};

struct Queue {
  std::vector<Copy> copies;
  int committed_groups = 0;
};

Queue queues[kMaxThreads];

}  // namespace

void forget_copies(int thread_count) {
  for (int rank = 0; rank < thread_count; ++rank) {
    queues[rank].copies.clear();
    queues[rank].committed_groups = 0;
  }
}

void expect_no_copies_in_flight() {
  if (!queues[running->rank].copies.empty()) {
    fail("finished without waiting for its asynchronous copies");
  }
}

void wait_for_copies(int groups_left) {
  Queue& queue = queues[running->rank];
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group < queue.committed_groups - groups_left; ++copy) {
    note_access(copy->destination, kCopyBytes, Access::kWrite);
    std::memset(copy->destination, 0, kCopyBytes);
    if (copy->bytes > 0) {
      note_access(copy->source, copy->bytes, Access::kRead);
      std::memcpy(copy->destination, copy->source, copy->bytes);
    }
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace emulator

namespace fusedops::cuda::ptx {

using namespace emulator;

void cp_async(void* shared, const void* global, int bytes) {
  note_vector(__builtin_return_address(0), shared, kCopyBytes);
  note_vector(__builtin_return_address(0), global, kCopyBytes, bytes > 0);
  if (!is_shared(shared) || is_shared(global) || (bytes != 0 && bytes != kCopyBytes)) {
    fail("cp.async copies 0 or %d bytes from global to shared memory", kCopyBytes);
  }
  note_access(shared, kCopyBytes, Access::kWrite);
  std::memset(shared, kPoison, kCopyBytes);
  Queue& queue = queues[running->rank];
  queue.copies.push_back({shared, global, bytes, queue.committed_groups});
}

void cp_async_commit() { ++queues[running->rank].committed_groups; }

}  // namespace fusedops::cuda::ptx

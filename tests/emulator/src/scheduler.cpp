#include "scheduler.h"

#include <cstdarg>
#include <cstdio>
#include <random>

#include "async_copy.h"
#include "counts.h"
#include "memory.h"

dim3 blockDim;
dim3 gridDim;

namespace emulator {

Thread* running = nullptr;

namespace {

Thread threads[kMaxThreads];
Fiber host;
Thread* warp_end = nullptr;

dim3 block;
void (*call_kernel)(const void*) = nullptr;
const void* bound_kernel = nullptr;
char failure[512];

dim3 unflatten(uint64_t rank, dim3 size) { return dim3(rank % size.x, rank / size.x % size.y, rank / size.x / size.y); }

void suspend(WarpInstruction instruction, const char* file, int line) {
  Thread& self = *running;
  self.instruction = instruction;
  self.file = file;
  self.line = line;
  running = &self + 1;
  self.fiber.switch_to(running == warp_end ? host : running->fiber);
}

void run_thread() {
  call_kernel(bound_kernel);
  expect_no_copies_in_flight();
  suspend(nullptr, nullptr, 0);
}

// Stricter than the hardware, which lets threads that have returned miss a barrier.
bool stopped_together(const Thread& a, const Thread& b) {
  if (a.instruction == b.instruction && a.line == b.line) {
    return true;
  }
  char places[2][160];
  for (int i = 0; i < 2; ++i) {
    const Thread& thread = i == 0 ? a : b;
    if (thread.file != nullptr) {
      snprintf(places[i], sizeof(places[i]), "at the barrier at %s:%d", thread.file, thread.line);
    } else {
      snprintf(places[i], sizeof(places[i]), "%s", thread.instruction ? "at a warp-wide instruction" : "finished");
    }
  }
  snprintf(failure, sizeof(failure), "divergence: thread %d is %s while thread %d is %s", a.rank, places[0], b.rank,
           places[1]);
  return false;
}

// Runs the lanes until they reach a barrier or finish. Returns false on a failure.
bool run_warp(Thread* lanes, int count) {
  warp_end = lanes + count;
  while (true) {
    running = lanes;
    host.switch_to(lanes->fiber);
    if (failure[0] != '\0') {
      return false;
    }
    if (counting) {
      count_instructions();
    }
    for (int lane = 1; lane < count; ++lane) {
      if (!stopped_together(lanes[0], lanes[lane])) {
        return false;
      }
    }
    if (lanes->instruction == nullptr) {
      return true;
    }
    if (count < kWarpSize) {
      snprintf(failure, sizeof(failure), "a warp-wide instruction in a warp of only %d threads", count);
      return false;
    }
    lanes->instruction(lanes);
  }
}

bool run_block(int thread_count, int first_warp) {
  begin_block();
  for (int rank = 0; rank < thread_count; ++rank) {
    threads[rank].fiber.restart(rank, run_thread);
  }
  const int warps = (thread_count + kWarpSize - 1) / kWarpSize;
  const Thread& first = threads[first_warp % warps * kWarpSize];
  do {
    for (int turn = 0; turn < warps; ++turn) {
      const int rank = (first_warp + turn) % warps * kWarpSize;
      if (!run_warp(threads + rank, min(kWarpSize, thread_count - rank)) || !stopped_together(first, threads[rank])) {
        return false;
      }
    }
    pass_block_barrier();
  } while (first.file != nullptr);
  return true;
}

}  // namespace

const char* run_grid(const cudaLaunchConfig_t& config, void (*call)(const void*), const void* bound) {
  blockDim = config.blockDim;
  gridDim = config.gridDim;
  call_kernel = call;
  bound_kernel = bound;
  failure[0] = '\0';
  const int thread_count = blockDim.x * blockDim.y * blockDim.z;
  for (int rank = 0; rank < thread_count; ++rank) {
    threads[rank].rank = rank;
    threads[rank].index = unflatten(rank, blockDim);
  }
  begin_launch(config.dynamicSmemBytes);
  forget_copies(thread_count);
  begin_counts(bound);

  // Blocks and warps start somewhere else in each launch, so that sums made with atomics vary as on hardware.
  static std::minstd_rand random;
  const uint64_t blocks = uint64_t{gridDim.x} * gridDim.y * gridDim.z;
  const uint64_t first_block = random() % blocks;
  for (uint64_t turn = 0; turn < blocks; ++turn) {
    block = unflatten((first_block + turn) % blocks, gridDim);
    if (!run_block(thread_count, random() % kWarpSize)) {
      return failure;
    }
  }
  end_counts(config);
  return nullptr;
}

void join_warp(WarpInstruction instruction, void* operands) {
  running->operands = operands;
  suspend(instruction, nullptr, 0);
}

void fail(const char* format, ...) {
  const int length =
      snprintf(failure, sizeof(failure), "thread %d of block (%u, %u, %u): ", running->rank, block.x, block.y, block.z);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(failure + length, sizeof(failure) - length, format, arguments);
  va_end(arguments);
  running->fiber.switch_to(host);
  __builtin_unreachable();
}

void sync_block(const char* file, int line) { suspend(nullptr, file, line); }

dim3 thread_index() { return running->index; }
dim3 block_index() { return block; }
int lane() { return running->rank % kWarpSize; }

}  // namespace emulator

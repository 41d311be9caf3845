// How the persistent kernel lays out a thread block, and whether it should run at all.
#pragma once

#include <algorithm>

#include <fusedops/detail/cuda/access.cuh>
#include <fusedops/detail/cuda/launch.cuh>
#include <fusedops/detail/cuda/reduce.cuh>

#include "ops/recurrent/kernels.h"

namespace fusedops::recurrent {

// Leaves each thread 128 registers.
constexpr int kMostThreads = 512;
constexpr int kMostSequences = 4;
// More would only lengthen the sum that each unit's thread has to take alone.
constexpr int kMostSplits = 8;
constexpr int kLeastDepthsPerSplit = 8;
// With the operands, the partial sums fit the 64 KiB of the smallest shared memory.
constexpr int kMostPartialBytes = 48 << 10;

// An estimate of one stage, in clock cycles.
constexpr int64_t kSharedBytesPerCycle = 128;
constexpr int64_t kL2BytesPerCycle = 48;
constexpr int64_t kStageCycles = 800;
constexpr int64_t kLaunchedStageCycles = 20000;  // a product and a task's kernel, bound by their launches

// The product that a stage reads. Its weights are packed as [depths][blocks][padded_width], and offsets count elements.
struct ProductLayout {
  int depths;
  int blocks;
  int width;
  int padded_width;  // to 16 bytes
  int splits;
  int packed_offset;
  int resident_depths;
  int resident_offset;

  FUSEDOPS_HOST_DEVICE int depth_size() const { return blocks * padded_width; }
};

// Shared memory holds the resident weights, then the partial sums, then the operands.
struct BlockLayout {
  int threads;
  int sequences;  // 1, 2 or 4
  ProductLayout products[kMostStages];
  int packed_size;  // of one direction
  int resident_size;
  int partial_size;  // [splits][blocks][sequences][padded_width]
  int operand_size;  // of one sequence
};

struct LoopPlan {
  BlockLayout layout;
  int64_t blocks;  // in each direction
  size_t shared_bytes;
  int64_t step_cycles;
};

// The width must be at most kMostThreads.
inline LoopPlan make_loop_plan(const Recurrence& recurrence) {
  const cuda::DeviceLimits limits = cuda::device_limits();
  const int element_bytes = int(size_of(recurrence.dtype));
  const int sum_bytes = int(size_of(acc_dtype(recurrence.dtype)));
  const int packet_cols = cuda::kVectorBytes / element_bytes;
  const int width = int(recurrence.width());
  const auto blocks_of = [&](int sequences) { return ceil_div(recurrence.schedule.sequences, sequences); };

  BlockLayout layout = {};
  // Sequences share a block only once every multiprocessor has one.
  layout.sequences = 1;
  while (layout.sequences < kMostSequences && 2 * layout.sequences * width <= kMostThreads &&
         blocks_of(layout.sequences) * recurrence.directions > limits.multiprocessors) {
    layout.sequences *= 2;
  }
  layout.threads = layout.sequences * width;
  layout.operand_size = (recurrence.backward ? recurrence.stages[0].blocks : 1) * width;
  for (int stage = 0; stage <= recurrence.last_stage; ++stage) {
    ProductLayout& product = layout.products[stage];
    product.depths = int(recurrence.stages[recurrence.neighbour(stage)].width);
    product.blocks = recurrence.stages[recurrence.source(stage)].blocks;
    product.width = int(recurrence.stages[stage].width);
    product.padded_width = int(round_up(product.width, packet_cols));
    const int packets = product.depth_size() / packet_cols;
    const int split_size = layout.sequences * product.depth_size();
    const int most_splits = std::min({kMostSplits, product.depths / kLeastDepthsPerSplit, kMostThreads / packets,
                                      kMostPartialBytes / (split_size * sum_bytes)});
    product.splits = std::max(most_splits, 1);
    product.packed_offset = layout.packed_size;
    layout.packed_size += product.depths * product.depth_size();
    layout.threads = std::max(layout.threads, product.splits * packets);
    layout.partial_size = std::max(layout.partial_size, product.splits * split_size);
  }
  layout.threads = int(round_up(layout.threads, cuda::kWarpSize));

  const int other_bytes = (layout.partial_size + layout.sequences * layout.operand_size) * sum_bytes;
  const int room = std::max(int(limits.shared_bytes_per_block) - other_bytes, 0) / element_bytes;
  for (int stage = 0; stage <= recurrence.last_stage; ++stage) {
    ProductLayout& product = layout.products[stage];
    product.resident_offset = layout.resident_size;
    product.resident_depths = std::min((room - layout.resident_size) / product.depth_size(), product.depths);
    layout.resident_size += product.resident_depths * product.depth_size();
  }
  const int64_t resident_bytes = layout.resident_size * element_bytes;
  const int64_t streamed_bytes = (layout.packed_size - layout.resident_size) * element_bytes;

  const int64_t blocks = blocks_of(layout.sequences);
  const int64_t waves = ceil_div(blocks * recurrence.directions, limits.multiprocessors);
  const int64_t cycles = kStageCycles + resident_bytes / kSharedBytesPerCycle + streamed_bytes / kL2BytesPerCycle;
  return {layout, blocks, size_t(resident_bytes + other_bytes), waves * cycles};
}

inline bool loop_pays(const Recurrence& recurrence) {
  if (recurrence.width() > kMostThreads) {
    return false;
  }
  const LoopPlan plan = make_loop_plan(recurrence);
  const int64_t launched_stages = recurrence.directions * (recurrence.last_stage + 1);
  return plan.layout.threads <= kMostThreads && plan.step_cycles <= launched_stages * kLaunchedStageCycles;
}

}  // namespace fusedops::recurrent

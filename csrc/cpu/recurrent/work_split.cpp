#include "cpu/recurrent/work_split.h"

#include <fusedops/detail/cpu/micro_kernel.h>

#include "cpu/recurrent/loop.h"

namespace fusedops::recurrent {
namespace {

// A group's state stays in L2 beside the weights: 96 rows of 256 floats take 0.7 MiB with their products.
constexpr int64_t kMostGroupRows = 96;
// With this many rows the arithmetic hides the reading of weights from L3.
constexpr int64_t kComputeBoundRows = 2 * cpu::kTileRows;
// Weights up to this size stay in any recent core's L2.
constexpr int64_t kCachedWeightBytes = 512 << 10;
// Past this much for each thread, most come from L3 or memory at every step. A few rows then gain little from packing.
constexpr int64_t kStreamedWeightBytes = 2 << 20;
// Reading this much of the weights takes longer than a team needs to synchronise.
constexpr int64_t kLeastSliceBytes = 96 << 10;
// Multiply-adds that take about as long as waking a thread.
constexpr int64_t kWorkPerThread = 1 << 18;
// Packing costs about as much as this many steps gain from it, with cached weights and with streamed ones.
constexpr int64_t kLeastSteps = 3;
constexpr int64_t kLeastStreamedSteps = 12;

}  // namespace

WorkSplit split_work(const Recurrence& recurrence) {
  const int64_t panel_cols = dispatch_acc(recurrence.dtype, [](auto acc) { return cpu::kPanelCols<decltype(acc)>; });
  const int64_t sequences = recurrence.schedule.sequences;
  const int64_t weights = recurrence.weight_count();
  const int64_t weight_bytes = weights * size_of(acc_dtype(recurrence.dtype));
  const int directions = recurrence.directions;
  const int threads = cpu::worker_count(recurrence.walks[0].out.rows * directions * weights, kWorkPerThread);
  const int64_t per_direction = std::max(threads / directions, 1);

  const int64_t most_members =
      std::clamp<int64_t>(weight_bytes / kLeastSliceBytes, 1, ceil_div(recurrence.width(), panel_cols));
  const int64_t least_rows = weight_bytes <= kCachedWeightBytes ? 1 : kComputeBoundRows;
  int64_t groups = std::clamp<int64_t>(sequences / least_rows, 1, per_direction);
  const int members = int(std::min(per_direction / groups, most_members));
  groups = std::min(per_direction / members, sequences);
  if (members == 1) {
    groups *= ceil_div(sequences, groups * kMostGroupRows);
  }

  // Half weights are widened once, unless the steps would then wait for twice as many bytes.
  const bool memory_bound = weight_bytes > kCachedWeightBytes * members && sequences < groups * kComputeBoundRows;
  const int workers = int(std::min<int64_t>(directions * groups * members, threads));
  return {groups, members, workers, panel_cols, memory_bound ? recurrence.dtype : acc_dtype(recurrence.dtype)};
}

bool loop_pays(const Recurrence& recurrence) {
  const int64_t weight_bytes = recurrence.weight_count() * size_of(recurrence.dtype);
  const bool streams =
      weight_bytes > kStreamedWeightBytes * cpu::thread_count() && recurrence.schedule.sequences < cpu::kTileRows;
  return recurrence.schedule.steps >= (streams ? kLeastStreamedSteps : kLeastSteps);
}

}  // namespace fusedops::recurrent

#include "cpu/gate_attention/schedule.h"

#include <numeric>

namespace fusedops::gate_attention {
namespace {

// Multiply-adds worth waking a thread for: a few microseconds.
constexpr int64_t kGrain = 1 << 17;
// What a score and the set-up of a head cost beside the products, in multiply-adds.
constexpr int64_t kScoreCost = 16;
constexpr int64_t kHeadCost = 1 << 12;
// With this many tasks each, threads finish within an eighth of one another.
constexpr int64_t kTasksPerWorker = 8;
// Each share of the queries packs the keys again, which fewer queries would not repay.
constexpr int64_t kFewestQueries = 16;
// One thread's share of a chunk's projections. In inference they are written, read and dropped while still in the
// last-level cache. Training stores them anyway, and gains more from the threads meeting less often.
constexpr int64_t kInferenceChunkBytes = 2 << 20;
constexpr int64_t kTrainingChunkBytes = 8 << 20;

// Of the biases that vary with both query and key, the one shared by the most rows and heads.
const Bias* most_shared_bias(const Attention& attention) {
  const Bias* best = nullptr;
  int64_t most_sharers = 1;
  for (int index = 0; index < attention.bias_count; ++index) {
    const Strides& strides = attention.biases[index].strides;
    int64_t sharers = strides.head == 0 ? attention.heads : 1;
    for (int axis = 0; axis < attention.batch_axes; ++axis) {
      sharers *= strides.batch[axis] == 0 ? attention.batch_sizes[axis] : 1;
    }
    if (strides.query != 0 && strides.key != 0 && sharers > most_sharers) {
      best = &attention.biases[index];
      most_sharers = sharers;
    }
  }
  return best;
}

}  // namespace

Schedule::Schedule(const Attention& attention) {
  const int64_t heads = attention.rows * attention.heads;
  const int64_t head_cost = attention.queries * attention.keys * (2 * attention.width + kScoreCost) + kHeadCost;
  workers = cpu::worker_count(heads * head_cost, kGrain);
  parts = std::min({workers / std::gcd<int64_t>(heads, workers), ceil_div(kTasksPerWorker * workers, heads),
                    ceil_div(attention.queries, kFewestQueries)});
  workers = int(std::min<int64_t>(workers, heads * parts));

  const Bias* shared = most_shared_bias(attention);
  std::vector<std::pair<int64_t, int64_t>> order(heads);
  for (int64_t index = 0; index < heads; ++index) {
    const int64_t row = index / attention.heads;
    order[index] = {shared ? attention.offset(shared->strides, row, index % attention.heads) : 0, index};
  }
  if (shared) {
    std::sort(order.begin(), order.end());
  }
  tasks.reserve(heads * parts);
  for (int64_t part = 0; part < parts; ++part) {
    const cpu::Range queries = cpu::share(attention.queries, part, parts, kFewestQueries);
    for (const auto& [offset, index] : order) {
      tasks.push_back({index / attention.heads, index % attention.heads, queries});
    }
  }
}

int64_t chunk_rows(int64_t rows, int64_t row_bytes, bool training) {
  return even_chunk(rows, row_bytes, (training ? kTrainingChunkBytes : kInferenceChunkBytes) * cpu::thread_count());
}

}  // namespace fusedops::gate_attention

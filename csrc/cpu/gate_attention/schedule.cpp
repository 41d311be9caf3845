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
// A chunk outgrows two threads' shares only where it is still this small a fraction of all the rows.
constexpr int64_t kFewestLargeChunks = 8;
// What all threads together hold of their heads, unless two whole heads take more or the spans would be too short.
constexpr int64_t kForwardBytes = 8 << 20;
constexpr int64_t kBackwardBytes = 16 << 20;
// A block of queries against this many keys takes some 20 microseconds, several times what a team takes to meet.
constexpr int64_t kFewestMemberKeys = 128;

int64_t head_count(const Attention& attention) { return attention.rows * attention.heads; }

int64_t acc_bytes(const Attention& attention) { return size_of(acc_dtype(attention.dtype)); }

int64_t score_bytes(const Attention& attention) { return attention.queries * attention.keys * acc_bytes(attention); }

int worker_count(const Attention& attention) {
  const int64_t head_cost = attention.queries * attention.keys * (2 * attention.width + kScoreCost) + kHeadCost;
  return cpu::worker_count(head_count(attention) * head_cost, kGrain);
}

// How many heads of all rows share each [R, K] slice. 0 unless it varies with both query and key.
int64_t sharers_of(const Attention& attention, const Strides& strides) {
  int64_t sharers = strides.head == 0 ? attention.heads : 1;
  for (int axis = 0; axis < attention.batch_axes; ++axis) {
    sharers *= strides.batch[axis] == 0 ? attention.batch_sizes[axis] : 1;
  }
  return strides.query != 0 && strides.key != 0 ? sharers : 0;
}

bool has_shared_gradient(const Attention& attention, const Bias& bias) {
  return bias.grad && sharers_of(attention, bias.grad_strides) > 1;
}

int64_t shared_gradients(const Attention& attention) {
  return std::count_if(attention.biases, attention.biases + attention.bias_count,
                       [&](const Bias& bias) { return has_shared_gradient(attention, bias); });
}

// The strides by which to group the tasks, or null: the most shared gradient's, since teams that meet in one of its
// slices need copies, or else the most shared bias's.
const Strides* most_shared_strides(const Attention& attention) {
  const bool by_gradient = shared_gradients(attention) > 0;
  const Strides* best = nullptr;
  int64_t most_sharers = 1;
  for (int index = 0; index < attention.bias_count; ++index) {
    const Bias& bias = attention.biases[index];
    const Strides& strides = by_gradient ? bias.grad_strides : bias.strides;
    const int64_t sharers = by_gradient && !bias.grad ? 0 : sharers_of(attention, strides);
    if (sharers > most_sharers) {
      best = &strides;
      most_sharers = sharers;
    }
  }
  return best;
}

// The size from `wanted` up to `most`, or failing that below, whose teams leave at most an eighth of the workers idle.
int team_size(int workers, int wanted, int most) {
  const auto fits = [workers](int members) { return workers % members * 8 <= workers; };
  for (int members = wanted; members <= most; ++members) {
    if (fits(members)) {
      return members;
    }
  }
  int members = std::min(wanted, most);
  while (!fits(members)) {
    --members;
  }
  return members;
}

}  // namespace

Schedule Schedule::forward(const Attention& attention) {
  const int workers = worker_count(attention);
  return {attention, workers, 1, kTasksPerWorker * workers};
}

Schedule Schedule::backward(const Attention& attention) {
  // A team holds k twice, v, d_k, d_v and two blocks of scores, and may need a copy of a gradient's slice.
  const int64_t channel_bytes = attention.keys * acc_bytes(attention);
  const int64_t team_bytes =
      (5 * attention.width + 2 * kQueryBlock) * channel_bytes + shared_gradients(attention) * score_bytes(attention);
  const int workers = worker_count(attention);
  const int64_t most_teams = std::max<int64_t>(kBackwardBytes / team_bytes, 2);
  const int64_t most_members = std::clamp<int64_t>(attention.keys / kFewestMemberKeys, 1, workers);
  const int members = team_size(workers, int(ceil_div(workers, most_teams)), int(most_members));
  const int teams = workers / members;
  // Each part of a head keeps a d_k and a d_v of its own.
  const int64_t affordable = std::max(kBackwardBytes / (2 * attention.width * channel_bytes), 2 * kTasksPerWorker);
  return {attention, teams, members, std::clamp<int64_t>(affordable, teams, kTasksPerWorker * teams)};
}

Schedule::Schedule(const Attention& attention, int most_teams, int members, int64_t most_tasks) : members(members) {
  const int64_t heads = head_count(attention);
  parts = std::min({most_teams / std::gcd<int64_t>(heads, most_teams), ceil_div(most_tasks, heads),
                    ceil_div(attention.queries, kFewestQueries)});
  teams = int(std::min<int64_t>(most_teams, heads * parts));

  const Strides* shared = most_shared_strides(attention);
  std::vector<std::pair<int64_t, int64_t>> order(heads);
  for (int64_t index = 0; index < heads; ++index) {
    const int64_t row = index / attention.heads;
    order[index] = {shared ? attention.offset(*shared, row, index % attention.heads) : 0, index};
  }
  if (shared) {
    std::sort(order.begin(), order.end());
  }
  tasks.reserve(heads * parts);
  for (int64_t part = 0; part < parts; ++part) {
    const cpu::Range queries = cpu::share(attention.queries, part, parts, kFewestQueries);
    for (const auto& [offset, index] : order) {
      tasks.push_back({index / attention.heads, index % attention.heads, queries, {0, attention.keys}});
    }
  }
}

int64_t forward_span(const Attention& attention, int workers) {
  const int64_t block_bytes = 2 * kKeyBlock * attention.width * acc_bytes(attention);
  return std::min(attention.keys, std::max<int64_t>(kForwardBytes / (workers * block_bytes), 1) * kKeyBlock);
}

// The tasks' order spares only one gradient its copies. Those of any other can take as much as all the scores.
int64_t backward_wave_rows(const Attention& attention) {
  const int64_t row_bytes = attention.heads * score_bytes(attention);
  return shared_gradients(attention) > 1 ? even_chunk(attention.rows, row_bytes, kBackwardBytes) : attention.rows;
}

int64_t chunk_rows(int64_t rows, int64_t row_bytes, bool training) {
  const int64_t share = training ? kTrainingChunkBytes : kInferenceChunkBytes;
  const int64_t most = std::max(2 * share, rows * row_bytes / kFewestLargeChunks);
  return even_chunk(rows, row_bytes, std::min(share * cpu::thread_count(), most));
}

}  // namespace fusedops::gate_attention

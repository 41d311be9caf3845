#include "cpu/attention/schedule.h"

#include <numeric>

namespace fusedops::attention {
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
// What all threads together hold of their heads, unless two whole heads take more or the spans would be too short.
constexpr int64_t kForwardBytes = 8 << 20;
constexpr int64_t kBackwardBytes = 16 << 20;
// A block of queries against this many keys takes some 20 microseconds, several times what a team takes to meet.
constexpr int64_t kFewestMemberKeys = 128;

int64_t head_count(const Attention& attention) { return attention.rows * attention.heads; }

int64_t widths(const Attention& attention) { return attention.width() + attention.value_width(); }

int64_t acc_bytes(const Attention& attention) { return size_of(acc_dtype(attention.dtype)); }

int64_t score_bytes(const Attention& attention) { return attention.queries * attention.keys * acc_bytes(attention); }

int worker_count(const Attention& attention) {
  const int64_t head_cost = attention.queries * attention.keys * (widths(attention) + kScoreCost) + kHeadCost;
  return cpu::worker_count(head_count(attention) * head_cost, kGrain);
}

// How many heads lie side by side in a cache line. They are taken in turn, or each would fetch the line again.
int64_t heads_in_a_line(const Attention& attention) {
  constexpr int64_t kLineBytes = 64;
  const int64_t bytes = attention.q.head_stride * size_of(attention.dtype);
  return bytes > 0 ? std::clamp<int64_t>(kLineBytes / bytes, 1, attention.heads) : 1;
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

// Heads are cut at multiples of this. A causal block multiplies the values up to its last query by weights of zero, and
// were it to straddle two of torch's blocks, a NaN among them would reach queries that it does not reach in torch.
int64_t cutting_unit(const Attention& attention) { return attention.causal ? kQueryBlock : kFewestQueries; }

// How many scores the queries before this one see.
double scores_before(const Attention& attention, int64_t query) {
  const double triangle = attention.causal ? std::min(query, attention.keys) : 0;
  return triangle * triangle / 2 + (query - triangle) * attention.keys;
}

// The cut, from 0 to R, that comes nearest to having this fraction of a head's scores before it.
int64_t cut_at(const Attention& attention, double fraction) {
  const int64_t size = cutting_unit(attention);
  const double wanted = scores_before(attention, attention.queries) * fraction;
  int64_t query = 0;
  while (query < attention.queries && scores_before(attention, query + size / 2) < wanted) {
    query += size;
  }
  return std::min(query, attention.queries);
}

// The first query of each part, and then R. The parts hold about as many visible scores each, and none is empty.
std::vector<int64_t> cut_queries(const Attention& attention, int64_t parts) {
  const int64_t size = cutting_unit(attention);
  const int64_t units = ceil_div(attention.queries, size);
  std::vector<int64_t> cuts = {0};
  for (int64_t part = 1; part < parts; ++part) {
    cuts.push_back(
        std::clamp(cut_at(attention, double(part) / parts), cuts.back() + size, (units - parts + part) * size));
  }
  cuts.push_back(attention.queries);
  return cuts;
}

}  // namespace

Schedule Schedule::forward(const Attention& attention) {
  const int workers = worker_count(attention);
  return {attention, workers, 1, kTasksPerWorker * workers};
}

Schedule Schedule::backward(const Attention& attention) {
  // A team holds k twice, v, d_k, d_v and two blocks of scores, and may need copies of a gradient's slices.
  const int64_t channel_bytes = attention.keys * acc_bytes(attention);
  const int64_t team_bytes = (widths(attention) * 2 + attention.width() + 2 * kQueryBlock) * channel_bytes +
                             shared_gradients(attention) * heads_in_a_line(attention) * score_bytes(attention);
  const int workers = worker_count(attention);
  // Under a causal mask the members with the later keys idle for half of the time, so teams are worth less.
  const int64_t most_teams = std::max<int64_t>((attention.causal ? 2 : 1) * kBackwardBytes / team_bytes, 2);
  const int64_t most_members = std::clamp<int64_t>(attention.keys / kFewestMemberKeys, 1, workers);
  const int members = team_size(workers, int(ceil_div(workers, most_teams)), int(most_members));
  const int teams = workers / members;
  // Each part of a head keeps a d_k and a d_v of its own.
  const int64_t affordable = std::max(kBackwardBytes / (widths(attention) * channel_bytes), 2 * kTasksPerWorker);
  return {attention, teams, members, std::clamp<int64_t>(affordable, teams, kTasksPerWorker * teams)};
}

Schedule::Schedule(const Attention& attention, int most_teams, int members, int64_t most_tasks) : members(members) {
  const int64_t heads = head_count(attention);
  const int64_t parts = std::min({most_teams / std::gcd<int64_t>(heads, most_teams), ceil_div(most_tasks, heads),
                                  ceil_div(attention.queries, cutting_unit(attention))});
  teams = int(std::min<int64_t>(most_teams, heads * parts));
  // Tasks that add to one slice of a bias's gradient must be cut alike.
  const bool has_gradient = std::any_of(attention.biases, attention.biases + attention.bias_count,
                                        [](const Bias& bias) { return bias.grad != nullptr; });
  attention.skips_hidden && !has_gradient ? deal_in_order(attention, parts > 1) : deal_by_bias(attention, parts);
}

// Lays the heads end to end, and gives each team a stretch with as many scores. Where a mask makes the parts of a head
// unequal, a team does best with whole heads, and whole groups of them.
void Schedule::deal_in_order(const Attention& attention, bool cuts_heads) {
  const int64_t heads = head_count(attention);
  int64_t position = 0;  // counts the queries of all heads
  first_tasks_ = {0};
  for (int team = 1; team <= teams; ++team) {
    const int64_t cut = cuts_heads ? cut_at(attention, double(heads * team % teams) / teams) : 0;
    const int64_t end = heads * team / teams * attention.queries + cut;
    if (position == end) {
      continue;
    }
    while (position < end) {
      const int64_t head = position / attention.queries;
      const int64_t first = position % attention.queries;
      const cpu::Range queries = {first, std::min(first + end - position, attention.queries)};
      tasks.push_back({head / attention.heads, head % attention.heads, queries, {0, attention.keys}});
      position += queries.size();
    }
    first_tasks_.push_back(int64_t(tasks.size()));
  }
  teams = int(first_tasks_.size()) - 1;
}

// Cuts all heads alike, and puts the sharers of a pair bias's slice together.
void Schedule::deal_by_bias(const Attention& attention, int64_t parts) {
  const int64_t heads = head_count(attention);
  const Strides* shared = most_shared_strides(attention);
  const int64_t neighbours = heads_in_a_line(attention);
  std::vector<std::pair<int64_t, int64_t>> order(heads);
  for (int64_t index = 0; index < heads; ++index) {
    const int64_t row = index / attention.heads;
    const int64_t first_in_line = index % attention.heads / neighbours * neighbours;
    order[index] = {shared ? attention.offset(*shared, row, first_in_line) : 0, index};
  }
  if (shared) {
    std::sort(order.begin(), order.end());
  }
  const std::vector<int64_t> cuts = cut_queries(attention, parts);
  tasks.reserve(heads * parts);
  for (int64_t part = 0; part < parts; ++part) {
    for (const auto& [offset, index] : order) {
      tasks.push_back(
          {index / attention.heads, index % attention.heads, {cuts[part], cuts[part + 1]}, {0, attention.keys}});
    }
  }
  first_tasks_ = {0};
  for (int team = 0; team < teams; ++team) {
    first_tasks_.push_back(cpu::share(heads * parts, team, teams).end);
  }
}

int64_t forward_span(const Attention& attention, int workers) {
  const int64_t block_bytes = kKeyBlock * widths(attention) * acc_bytes(attention);
  return std::min(attention.keys, std::max<int64_t>(kForwardBytes / (workers * block_bytes), 1) * kKeyBlock);
}

// The tasks' order spares only one gradient its copies. Those of any other can take as much as all the scores.
int64_t backward_wave_rows(const Attention& attention) {
  const int64_t row_bytes = attention.heads * score_bytes(attention);
  return shared_gradients(attention) > 1 ? even_chunk(attention.rows, row_bytes, kBackwardBytes) : attention.rows;
}

}  // namespace fusedops::attention

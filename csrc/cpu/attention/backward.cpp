// The backward of ops/attention/kernels.h, spread over threads. backward_worker.h has the arithmetic.
#include <deque>

#include <fusedops/detail/cpu/team.h>

#include "cpu/attention/backward_worker.h"

namespace fusedops::attention {
namespace {

template <typename Body>
void for_each_block(const Schedule& schedule, int team, Body body) {
  const Range tasks = schedule.tasks_of(team);
  for (int64_t index = tasks.begin; index < tasks.end; ++index) {
    const Range queries = schedule.tasks[index].queries;
    for (int64_t query = queries.begin; query < queries.end; query += kQueryBlock) {
      body(QueryBlock{index, schedule.after(index, tasks), {query, std::min(query + kQueryBlock, queries.end)}});
    }
  }
}

// Threads that split the keys of each head. Two sums run over all keys, so a block of queries takes three phases:
// the first sweep, the second sweep with all members' dots, and the adding up of their terms of d_q. Each phase does
// one of these for three blocks in a row, and what members hand each other has two copies that take turns.
template <typename T>
class Team {
 public:
  // Any member may have to stand in for another, so the memory of all belongs to the calling thread.
  Team(const Attention& attention, const Gradients& grads, const BiasGradients<T>& bias_grads,
       const KeyGradients<T>& key_grads, const Schedule& schedule, int team)
      : attention_(attention),
        grads_(grads),
        schedule_(schedule),
        stride_(width_stride<T>(attention, attention.width())),
        dots_(2 * schedule.members * kQueryBlock),
        d_q_terms_(2 * schedule.members * kQueryBlock * stride_),
        progress_(schedule.members) {
    for_each_block(schedule, team, [&](const QueryBlock& block) { blocks_.push_back(block); });
    for (int member = 0; member < schedule.members; ++member) {
      workers_.emplace_back(attention, grads, bias_grads, key_grads, schedule, member);
    }
  }

  void join(int member) {
    run_in_team(progress_.data(), schedule_.members, member, int64_t(blocks_.size()) + 2,
                [&](int64_t phase, int slice) { run_phase(phase, slice); });
  }

 private:
  int64_t slot(int64_t block, int member) const { return block % 2 * schedule_.members + member; }
  T* dots(int64_t block, int member) const { return &dots_[slot(block, member) * kQueryBlock]; }
  T* d_q_term(int64_t block, int member) const { return &d_q_terms_[slot(block, member) * kQueryBlock * stride_]; }

  void run_phase(int64_t phase, int member) {
    const int64_t count = int64_t(blocks_.size());
    if (phase == 0) {
      workers_[member].clear();
    }
    if (phase >= 2 && grads_.q) {
      store_d_q(phase - 2, member);
    }
    if (phase >= 1 && phase <= count) {
      second_sweep(phase - 1, member);
    }
    if (phase < count) {
      workers_[member].first_sweep(blocks_[phase], dots(phase, member));
    }
  }

  void second_sweep(int64_t block, int member) {
    T total[kQueryBlock] = {};
    for (int other = 0; other < schedule_.members; ++other) {
      add_row(dots(block, other), total, kQueryBlock);
    }
    const Buffer<T>& term = workers_[member].second_sweep(total);
    std::copy_n(term[0], kQueryBlock * stride_, d_q_term(block, member));
  }

  // Each member adds up some of the rows, in the first member's term.
  void store_d_q(int64_t block, int member) const {
    const Range queries = blocks_[block].queries;
    const Range rows = share(queries.size(), member, schedule_.members);
    T* const total = d_q_term(block, 0) + rows.begin * stride_;
    for (int other = 1; other < schedule_.members; ++other) {
      add_row(d_q_term(block, other) + rows.begin * stride_, total, rows.size() * stride_);
    }
    const Matrix d_q = query_side(grads_.q, schedule_.tasks[blocks_[block].task_index], queries);
    copy_matrix(Matrix::of(total, rows.size(), attention_.width(), stride_), d_q.row_range(rows.begin, rows.size()));
  }

  const Attention& attention_;
  const Gradients& grads_;
  const Schedule& schedule_;
  const int64_t stride_;
  const Scratch<T> dots_;       // [2, members, kQueryBlock]
  const Scratch<T> d_q_terms_;  // [2, members, kQueryBlock, stride_]
  std::vector<SliceProgress> progress_;
  std::vector<QueryBlock> blocks_;
  std::deque<BackwardWorker<T>> workers_;
};

template <typename T>
void backward_as(const Attention& attention, const Gradients& grads) {
  const Schedule schedule = Schedule::backward(attention);
  const BiasGradients<T> bias_grads(attention, schedule);
  const KeyGradients<T> key_grads(attention, schedule);
  if (schedule.members == 1) {
    parallel_workers(schedule.teams, [&](int team) {
      BackwardWorker<T> worker(attention, grads, bias_grads, key_grads, schedule, 0);
      worker.clear();
      for_each_block(schedule, team, [&](const QueryBlock& block) { worker.run_alone(block); });
    });
  } else {
    std::deque<Team<T>> teams;
    for (int team = 0; team < schedule.teams; ++team) {
      teams.emplace_back(attention, grads, bias_grads, key_grads, schedule, team);
    }
    parallel_workers(schedule.teams * schedule.members,
                     [&](int worker) { teams[worker / schedule.members].join(worker % schedule.members); });
  }
  bias_grads.merge_copies();
  key_grads.merge_parts(grads);
}

// Moves on past the rows that `attention` has.
void skip_rows(Attention& attention, Gradients& grads) {
  for (Heads* array : {&attention.q, &attention.k, &attention.v, &attention.gate, &attention.out, &grads.out, &grads.q,
                       &grads.k, &grads.v, &grads.gate}) {
    array->first = (*array)(attention.rows, 0);
  }
  const int64_t statistics = 2 * attention.rows * attention.heads * attention.queries;
  attention.softmax = static_cast<char*>(attention.softmax) + statistics * size_of(acc_dtype(attention.dtype));
  attention.first_row += attention.rows;
}

}  // namespace

void backward(const Attention& attention, const Gradients& grads) {
  const int64_t wave_rows = backward_wave_rows(attention);
  Attention wave = attention;
  Gradients wave_grads = grads;
  for (int64_t row = 0; row < attention.rows; row += wave_rows) {
    wave.rows = std::min(wave_rows, attention.rows - row);
    dispatch_acc(attention.dtype, [&](auto acc) { backward_as<decltype(acc)>(wave, wave_grads); });
    skip_rows(wave, wave_grads);
  }
}

}  // namespace fusedops::attention

#include "cpu/attention/bias_gradients.h"

#include <unordered_map>

namespace fusedops::attention {
namespace {

constexpr int64_t kMergeGrain = 1 << 14;

}  // namespace

template <typename T>
BiasGradients<T>::BiasGradients(const Attention& attention, const Schedule& schedule) : schedule_(schedule) {
  struct Claim {
    int worker;
    Rows<T> slice;
  };
  for (int index = 0; index < attention.bias_count; ++index) {
    const Bias& bias = attention.biases[index];
    if (!bias.grad) {
      continue;
    }
    const Strides& strides = bias.grad_strides;
    strides_.push_back(&strides);
    std::unordered_map<T*, Claim> latest_claims;
    for (int worker = 0; worker < schedule.members * schedule.teams; ++worker) {
      const Range keys = schedule.keys_of(worker / schedule.teams);
      const Range tasks = schedule.tasks_of(worker % schedule.teams);
      for (int64_t position = tasks.begin; position < tasks.end; ++position) {
        const Task& task = schedule.tasks[position];
        const Rows<T> slice = {static_cast<T*>(bias.grad) + attention.offset(strides, task.row, task.head) +
                                   task.queries.begin * strides.query + keys.begin * strides.key,
                               strides.query};
        Claim& claim = latest_claims.try_emplace(slice.data, Claim{worker, slice}).first->second;
        if (claim.worker != worker) {
          const int64_t rows = strides.query ? task.queries.size() : 1;
          const int64_t cols = strides.key ? keys.size() : 1;
          copies_.push_back({slice, rows, cols, std::make_unique<T[]>(rows * cols)});
          claim = {worker, {copies_.back().values.get(), strides.query ? cols : 0}};
        }
        slices_.push_back(claim.slice);
      }
    }
  }
}

template <typename T>
void BiasGradients<T>::add(int64_t task, int member, Range queries, Range keys, Rows<const T> block) const {
  const int64_t first_query = queries.begin - schedule_.tasks[task].queries.begin;
  for (size_t bias = 0; bias < strides_.size(); ++bias) {
    const Rows<T> slice = slices_[(bias * schedule_.members + member) * schedule_.tasks.size() + task];
    for (int64_t row = 0; row < queries.size(); ++row) {
      const T* const source = block[row];
      T* const target = slice[first_query + row];
      if (strides_[bias]->key) {
        add_row(source, target + keys.begin, keys.size());
      } else {
        Vec<T> sum = {};
        for_each_vector<T>(keys.size(), [&](int64_t col, auto count) { sum += load(source + col, count); });
        *target += reduce_sum(sum);
      }
    }
  }
}

template <typename T>
Rows<T> BiasGradients<T>::sole_target(int64_t task, int member, Range queries, Range keys) const {
  if (strides_.size() != 1 || !strides_[0]->key || keys.size() % kLanes<T> != 0) {
    return {};
  }
  const Rows<T> slice = slices_[member * schedule_.tasks.size() + task];
  return {slice[queries.begin - schedule_.tasks[task].queries.begin] + keys.begin, slice.stride};
}

template <typename T>
void BiasGradients<T>::merge_copies() const {
  int64_t total = 0;
  for (const Copy& copy : copies_) {
    total += copy.rows * copy.cols;
  }
  // Copies of one slice have one shape, so each of its elements stays with one worker.
  const int workers = worker_count(total, kMergeGrain);
  parallel_workers(workers, [&](int worker) {
    for (const Copy& copy : copies_) {
      const Range rows = copy.rows > 1 ? share(copy.rows, worker, workers) : Range{0, 1};
      const Range cols = copy.rows > 1 ? Range{0, copy.cols} : share(copy.cols, worker, workers, kLanes<T>);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        add_row(copy.values.get() + row * copy.cols + cols.begin, copy.original[row] + cols.begin, cols.size());
      }
    }
  });
}

template class BiasGradients<float>;
template class BiasGradients<double>;

}  // namespace fusedops::attention

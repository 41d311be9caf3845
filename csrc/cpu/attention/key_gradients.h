// Sums d_k and d_v over all the queries that attend to a head of keys, without a race and in a fixed order.
//
// A team's consecutive tasks on one head of keys form a run, which adds into one array. A run that has all of that
// head's tasks stores its sums itself. Any other leaves them here, to be added up afterwards.
#pragma once

#include "cpu/attention/narrow.h"
#include "cpu/attention/schedule.h"

namespace fusedops::attention {

// d_k^T and d_v^T, [C, keys] and [V, keys], one above the other.
template <typename T>
struct KeySums {
  static int64_t size(const Attention& attention, int64_t keys) {
    return (attention.width() + attention.value_width()) * key_stride<T>(keys);
  }

  KeySums() = default;
  KeySums(const Attention& attention, T* data, int64_t keys)
      : k{data, key_stride<T>(keys)},
        v{k[attention.width()], k.stride},
        channels(attention.width() + attention.value_width()) {}

  void clear(int64_t keys) const {
    for (int64_t row = 0; row < channels; ++row) {
      std::fill_n(k[row], round_up(keys, kLanes<T>), T(0));
    }
  }

  void store(const Attention& attention, const Gradients& grads, const Task& task) const {
    for (const auto& [sums, grad] : {std::pair(k, &grads.k), std::pair(v, &grads.v)}) {
      if (const Matrix target = key_side(attention, *grad, task)) {
        store_transposed(sums, target);
      }
    }
  }

  Rows<T> k = {};
  Rows<T> v = {};
  int64_t channels = 0;
};

struct KeyRun {
  Range tasks;
  int64_t queries;   // of all its tasks
  int64_t key_head;  // counted through all rows
  int64_t part;      // which array it leaves its sums in, or -1

  bool is_whole() const { return part < 0; }
};

template <typename T>
class KeyGradients {
 public:
  KeyGradients(const Attention& attention, const Schedule& schedule)
      : attention_(attention),
        schedule_(schedule),
        part_size_(KeySums<T>::size(attention, attention.keys)),
        parts_(checked_product({find_runs(), part_size_})) {}

  const KeyRun& run_of(int64_t task) const { return runs_[run_of_task_[task]]; }

  bool any_whole() const { return partial_runs_.size() < runs_.size(); }

  // Where a run that is not whole adds, from `key` on.
  KeySums<T> part(const KeyRun& run, int64_t key) const {
    return {attention_, &parts_[run.part * part_size_ + key], attention_.keys};
  }

  // Call it once all workers have finished.
  void merge_parts(const Gradients& grads) const {
    if (partial_runs_.empty()) {
      return;
    }
    const int64_t spans = ceil_div(attention_.keys, kKeyBlock);
    parallel_for(int64_t(first_parts_.size() - 1) * spans, 1, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const Range keys = share(attention_.keys, index % spans, spans, kLanes<T>);
        const KeyRun& first = runs_[partial_runs_[first_parts_[index / spans]]];
        const KeySums<T> total = part(first, keys.begin);
        for (int64_t other = first.part + 1; other < first_parts_[index / spans + 1]; ++other) {
          const KeySums<T> sums = part(runs_[partial_runs_[other]], keys.begin);
          for (int64_t row = 0; row < sums.channels; ++row) {
            add_row(sums.k[row], total.k[row], keys.size());
          }
        }
        total.store(attention_, grads, schedule_.tasks[first.tasks.begin].with_keys(keys));
      }
    });
  }

 private:
  // Returns how many are not whole.
  int64_t find_runs() {
    for (int team = 0; team < schedule_.teams; ++team) {
      const Range tasks = schedule_.tasks_of(team);
      for (int64_t index = tasks.begin; index < tasks.end; ++index) {
        const Task& task = schedule_.tasks[index];
        const int64_t key_head = task.row * attention_.key_heads() + task.head / attention_.group;
        if (index == tasks.begin || runs_.back().key_head != key_head) {
          runs_.push_back({{index, index}, 0, key_head, -1});
        }
        ++runs_.back().tasks.end;
        runs_.back().queries += task.queries.size();
        run_of_task_.push_back(int64_t(runs_.size()) - 1);
      }
    }
    std::vector<std::pair<int64_t, int64_t>> partial;
    for (size_t run = 0; run < runs_.size(); ++run) {
      if (runs_[run].queries < attention_.group * attention_.queries) {
        partial.emplace_back(runs_[run].key_head, run);
      }
    }
    std::sort(partial.begin(), partial.end());
    for (size_t part = 0; part < partial.size(); ++part) {
      if (part == 0 || partial[part].first != partial[part - 1].first) {
        first_parts_.push_back(part);
      }
      runs_[partial[part].second].part = part;
      partial_runs_.push_back(partial[part].second);
    }
    first_parts_.push_back(partial.size());
    return int64_t(partial.size());
  }

  const Attention& attention_;
  const Schedule& schedule_;
  std::vector<KeyRun> runs_;
  std::vector<int64_t> run_of_task_;
  std::vector<int64_t> partial_runs_;  // the run of each part; those of a head are together
  std::vector<int64_t> first_parts_;   // of each head that has parts, and then their number
  const int64_t part_size_;
  const Scratch<T> parts_;
};

}  // namespace fusedops::attention

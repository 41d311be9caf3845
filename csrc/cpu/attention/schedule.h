// How the attention is cut into tasks and dealt to threads. The deal depends only on the sizes, the biases' strides
// and the thread count, so sums are formed in a fixed order.
//
// A thread's working set grows with the keys that it holds. So that memory does not grow with the threads, each holds
// only a span of the keys once they are many: the forward takes the spans in turn, and the backward gives one to each
// member of a team.
#pragma once

#include <vector>

#include <fusedops/detail/cpu/lookahead.h>
#include <fusedops/detail/cpu/threads.h>
#include <fusedops/detail/shared/matrix.h>

#include "cpu/attention/tiles.h"

namespace fusedops::attention {

// Some queries of one head of one row, against some of its keys.
struct Task {
  int64_t row;
  int64_t head;
  cpu::Range queries;
  cpu::Range keys;

  Task with_keys(cpu::Range span) const { return {row, head, queries, span}; }
};

class Schedule {
 public:
  static Schedule forward(const Attention& attention);
  static Schedule backward(const Attention& attention);

  cpu::Range tasks_of(int team) const { return {first_tasks_[team], first_tasks_[team + 1]}; }

  cpu::Range keys_of(int member) const { return cpu::share(tasks[0].keys.end, member, members, kLanes<float>); }

  // The task after `index` in a team's range, or null.
  const Task* after(int64_t index, cpu::Range range) const {
    return index + 1 < range.end ? &tasks[index + 1] : nullptr;
  }

  int teams;
  int members;              // in each team; 1 in the forward
  std::vector<Task> tasks;  // with all keys; a head is cut into parts only where whole ones would leave teams idle

 private:
  // Cuts heads into parts until there are about `most_tasks`.
  Schedule(const Attention& attention, int most_teams, int members, int64_t most_tasks);

  void deal_in_order(const Attention& attention, bool cuts_heads);
  void deal_by_bias(const Attention& attention, int64_t parts);

  std::vector<int64_t> first_tasks_;  // of each team, and then the number of tasks
};

// How many keys each of the forward's workers holds at a time: all, or whole blocks.
int64_t forward_span(const Attention& attention, int workers);

// How many rows one schedule of the backward may take.
int64_t backward_wave_rows(const Attention& attention);

inline Matrix query_side(const Heads& array, const Task& task, cpu::Range queries) {
  return array(task.row, task.head).row_range(queries.begin, queries.size());
}

inline Matrix key_side(const Attention& attention, const Heads& array, const Task& task) {
  return array(task.row, task.head / attention.group).row_range(task.keys.begin, task.keys.size());
}

// The row of the softmax's statistics, or with `first_row` that of the dropout mask, for a query of a task.
inline int64_t score_row(const Attention& attention, const Task& task, int64_t query, int64_t first_row = 0) {
  return ((first_row + task.row) * attention.heads + task.head) * attention.queries + query;
}

// The pairs of max and 1 / sum, from a query on.
template <typename T>
T* softmax_of(const Attention& attention, const Task& task, int64_t query) {
  return static_cast<T*>(attention.softmax) + 2 * score_row(attention, task, query);
}

// Lists the memory of a task's head that comes after a block of queries. One head's share of an array is a line or two
// out of every few, which the hardware prefetcher does not follow.
class Upcoming {
 public:
  // `next` is the worker's next task, or null.
  Upcoming(const Attention& attention, const Task& task, const Task* next, cpu::Range queries, cpu::Lookahead& list)
      : attention_(attention), task_(task), next_(next), queries_(queries), list_(list) {
    list.clear();
  }

  // The next block, whichever task it is in. Like the others, it skips an array that is absent.
  void queries_of(const Heads& array) const {
    with_next_block([&](const Task& task, cpu::Range queries) { list_.add(query_side(array, task, queries)); });
  }

  template <typename T>
  void softmax() const {
    with_next_block([&](const Task& task, cpu::Range queries) {
      list_.add(Matrix::of(softmax_of<T>(attention_, task, queries.begin), queries.size(), 2, 2));
    });
  }

  // This block's turn of the keys that the next task reads, or that this one writes at its end.
  void next_keys_of(const Heads& array) const {
    if (next_) {
      add_keys(array, *next_);
    }
  }
  void own_keys_of(const Heads& array) const { add_keys(array, task_); }

 private:
  template <typename Body>
  void with_next_block(Body body) const {
    const bool last = queries_.end == task_.queries.end;
    if (const Task* task = last ? next_ : &task_) {
      const int64_t first = last ? task->queries.begin : queries_.end;
      body(*task, {first, std::min(first + kQueryBlock, task->queries.end)});
    }
  }

  void add_keys(const Heads& array, const Task& task) const {
    list_.add(key_side(attention_, array, task), (queries_.begin - task_.queries.begin) / kQueryBlock,
              ceil_div(task_.queries.size(), kQueryBlock));
  }

  const Attention& attention_;
  const Task& task_;
  const Task* next_;
  cpu::Range queries_;
  cpu::Lookahead& list_;
};

}  // namespace fusedops::attention

// How the attention is cut into tasks and dealt to threads. The deal depends only on the sizes, the biases' strides
// and the thread count, so sums are formed in a fixed order.
#pragma once

#include <vector>

#include "common/matrix.h"
#include "cpu/common/threads.h"
#include "ops/gate_attention/kernels.h"

namespace fusedops::gate_attention {

// Some queries of one head of one row, against all its keys.
struct Task {
  int64_t row;
  int64_t head;
  cpu::Range queries;
};

struct Schedule {
  explicit Schedule(const Attention& attention);

  cpu::Range tasks_of(int worker) const { return cpu::share(int64_t(tasks.size()), worker, workers); }

  int workers;
  int64_t parts;            // above 1 only where whole heads would leave threads idle
  std::vector<Task> tasks;  // [parts, heads of all rows], with those that share a slice of the pair bias together
};

// [count, C]: one head's share of an array of [rows, length, H, C], from position `first` on.
inline Matrix head_of(const Attention& attention, const void* array, int64_t length, const Task& task, int64_t first,
                      int64_t count) {
  const int64_t stride = attention.heads * attention.width;
  const Matrix all = {const_cast<void*>(array), attention.dtype, attention.rows * length, stride, stride};
  return all.block(task.row * length + first, task.head * attention.width, count, attention.width);
}

inline Matrix query_side(const Attention& attention, const void* array, const Task& task, cpu::Range queries) {
  return head_of(attention, array, attention.queries, task, queries.begin, queries.size());
}

inline Matrix key_side(const Attention& attention, const void* array, const Task& task) {
  return head_of(attention, array, attention.keys, task, 0, attention.keys);
}

// The pairs of max and 1 / sum, from a query on.
template <typename T>
T* softmax_of(const Attention& attention, const Task& task, int64_t query) {
  return static_cast<T*>(attention.softmax) +
         2 * ((task.row * attention.heads + task.head) * attention.queries + query);
}

}  // namespace fusedops::gate_attention

// The backward of ops/gate_attention/kernels.h. With e = exp(s - max) and g = d_out * sigmoid(gate) / sum:
//   d_gate   = d_out * out * (1 - sigmoid(gate))
//   d_p      = g @ v^T
//   d_s      = e * (d_p - mean),  mean[i] = (sum over j of e[i, j] * d_p[i, j]) / sum[i]
//   d_v      = e^T @ g,   d_k = d_s^T @ q / sqrt(C),   d_q = d_s @ k / sqrt(C)
//
// `mean` also equals d_out . out / sum, but only this form cancels d_p exactly where one key takes all the attention.
// So a block of queries keeps e and d_p for all keys, and goes over them twice.
#include "cpu/gate_attention/bias_gradients.h"
#include "cpu/gate_attention/scores.h"

namespace fusedops::gate_attention {
namespace {

// d_k^T and d_v^T of a task, one above the other.
template <typename T>
struct KeySums {
  Rows<T> rows;
  int64_t width;

  static int64_t size(const Attention& attention) { return 2 * attention.width * key_stride<T>(attention.keys); }

  KeySums(const Attention& attention, T* data) : rows{data, key_stride<T>(attention.keys)}, width(attention.width) {}

  T* k() const { return rows[0]; }
  T* v() const { return rows[width]; }

  void store(const Attention& attention, const Gradients& grads, const Task& task) const {
    for (const auto& [sums, grad] : {std::pair(k(), grads.k), std::pair(v(), grads.v)}) {
      if (grad) {
        copy_matrix(Matrix::of(sums, width, attention.keys, rows.stride).transposed(), key_side(attention, grad, task));
      }
    }
  }
};

template <typename T>
class BackwardWorker {
 public:
  BackwardWorker(const Attention& attention, const Gradients& grads, const BiasGradients<T>& bias_grads)
      : attention_(attention),
        grads_(grads),
        bias_grads_(bias_grads),
        needs_d_scores_(grads.q || grads.k || !bias_grads.empty()),
        scores_(attention),
        keys_(attention.keys, attention.width),
        v_transposed_(attention.width, key_stride<T>(attention.keys)),
        weights_(kQueryBlock, v_transposed_.stride),
        d_scores_(kQueryBlock, v_transposed_.stride),
        g_(kQueryBlock, width_stride<T>(attention.width)),
        gate_(kQueryBlock, g_.stride),
        result_(kQueryBlock, g_.stride) {}

  void run(int64_t task_index, const Task& task, const KeySums<T>& sums) {
    scores_.start_task(task);
    v_transposed_.fill_from(key_side(attention_, attention_.v, task).transposed());
    if (grads_.q) {
      keys_.fill_from(key_side(attention_, attention_.k, task));
    }
    for (int64_t query = task.queries.begin; query < task.queries.end; query += kQueryBlock) {
      const Range queries = {query, std::min(query + kQueryBlock, task.queries.end)};
      const int64_t rows = queries.size();
      // sums^T[C, keys] += left^T @ block
      const auto add_key_sums = [&](const Buffer<T>& left, const Buffer<T>& block, Range keys, T* target) {
        multiply_block<T>(attention_.width, round_up(keys.size(), kLanes<T>), rows, {left[0], 1, left.stride},
                          {block[0] + keys.begin, block.stride}, target + keys.begin, sums.rows.stride,
                          query > task.queries.begin);
      };
      start_queries(task, queries);
      for_each_key_block([&](Range keys) {
        recompute_weights(queries, keys);
        if (grads_.v) {
          add_key_sums(g_, weights_, keys, sums.v());
        }
        if (needs_d_scores_) {
          differentiate_weights(rows, keys);
        }
      });
      if (!needs_d_scores_) {
        continue;
      }
      for (int64_t row = 0; row < rows; row += kLanes<T>) {
        store(mean_ + row, sum_each(lanes_ + row) * load(inverse_sum_ + row));
      }
      result_.clear();
      for_each_key_block([&](Range keys) {
        const Rows<const T> d_scores = {d_scores_[0] + keys.begin, d_scores_.stride};
        differentiate_scores(rows, keys);
        bias_grads_.add(task_index, queries, keys, d_scores);
        if (grads_.k) {
          add_key_sums(scores_.q(), d_scores_, keys, sums.k());
        }
        if (grads_.q) {
          keys_.add(rows, keys, d_scores, result_);
        }
      });
      if (grads_.q) {
        scale_rows(result_, rows, [scale = scores_.scale()](int64_t) { return scale; });
        result_.copy_to(query_side(attention_, grads_.q, task, queries));
      }
    }
  }

 private:
  template <typename Body>
  void for_each_key_block(Body body) const {
    for (int64_t key = 0; key < attention_.keys; key += kKeyBlock) {
      body(Range{key, std::min(key + kKeyBlock, attention_.keys)});
    }
  }

  // Forms g, and d_gate on the way.
  void start_queries(const Task& task, Range queries) {
    const int64_t rows = queries.size();
    scores_.start_queries(task, queries);
    const T* const softmax = softmax_of<T>(attention_, task, queries.begin);
    for (int64_t row = 0; row < rows; ++row) {
      max_[row] = softmax[2 * row];
      inverse_sum_[row] = softmax[2 * row + 1];
    }
    std::fill_n(lanes_, kQueryBlock, Vec<T>{});
    g_.fill_from(query_side(attention_, grads_.out, task, queries));
    if (attention_.gate) {
      gate_.fill_from(query_side(attention_, attention_.gate, task, queries));
      result_.fill_from(query_side(attention_, attention_.out, task, queries));
      T* const g = g_[0];
      T* const result = result_[0];
      const T* const gate = gate_[0];
      for (int64_t index = 0; index < rows * g_.stride; index += kLanes<T>) {
        const Vec<T> open = sigmoid(load(gate + index));
        const Vec<T> d_out = load(g + index);
        store(result + index, d_out * load(result + index) * (T(1) - open));
        store(g + index, d_out * open);
      }
      if (grads_.gate) {
        result_.copy_to(query_side(attention_, grads_.gate, task, queries));
      }
    }
    scale_rows(g_, rows, [&](int64_t row) { return inverse_sum_[row]; });
  }

  // weights_ = e
  __attribute__((noinline)) void recompute_weights(Range queries, Range keys) const {
    const Rows<T> weights = {weights_[0] + keys.begin, weights_.stride};
    const T* const maxima = max_;
    const auto exponentiate = [=](int64_t row, int64_t col, auto& tile) __attribute__((always_inline)) {
      for_each_in_tile(tile, [&](int tile_row, int, Vec<T>& score)
                                 __attribute__((always_inline)) { score -= maxima[row + tile_row]; });
      for_each_in_tile(tile, [&](int tile_row, int vector, Vec<T> score) __attribute__((always_inline)) {
        store(weights[row + tile_row] + col + vector * kLanes<T>, softmax_exp(score));
      });
    };
    scores_.for_each_tile(queries, keys, weights, exponentiate);
  }

  // d_scores_ = d_p, and lanes_ += e * d_p
  __attribute__((noinline)) void differentiate_weights(int64_t rows, Range keys) {
    const Rows<const T> weights = {weights_[0] + keys.begin, weights_.stride};
    const Rows<T> d_weights = {d_scores_[0] + keys.begin, weights.stride};
    Vec<T>* const dots = lanes_;
    const auto keep = [=](int64_t row, int64_t col, auto& tile) __attribute__((always_inline)) {
      Vec<T> tile_dots[kScoreRows];
      for_each_in_tile(tile, [&](int tile_row, int vector, Vec<T> d_weight) __attribute__((always_inline)) {
        const int64_t key = col + vector * kLanes<T>;
        store(d_weights[row + tile_row] + key, d_weight);
        tile_dots[tile_row] = fma(load(weights[row + tile_row] + key), d_weight,
                                  vector == 0 ? dots[row + tile_row] : tile_dots[tile_row]);
      });
      std::memcpy(dots + row, tile_dots, sizeof(tile_dots));
    };
    for_each_score_tile<T>(rows, keys.size(), attention_.width, {g_[0], g_.stride},
                           {v_transposed_[0] + keys.begin, v_transposed_.stride}, keep);
  }

  // d_scores_ = d_s
  __attribute__((noinline)) void differentiate_scores(int64_t rows, Range keys) const {
    for (int64_t row = 0; row < rows; ++row) {
      const T* const weights = weights_[row];
      T* const d_scores = d_scores_[row];
      const T mean = mean_[row];
#pragma GCC unroll 4
      for (int64_t key = keys.begin; key < keys.end; key += kLanes<T>) {
        store(d_scores + key, load(weights + key) * (load(d_scores + key) - mean));
      }
    }
  }

  const Attention& attention_;
  const Gradients& grads_;
  const BiasGradients<T>& bias_grads_;
  const bool needs_d_scores_;
  Scores<T> scores_;
  const WeightedSum<T> keys_;
  const Buffer<T> v_transposed_;
  const Buffer<T> weights_;   // [kQueryBlock, K]
  const Buffer<T> d_scores_;  // [kQueryBlock, K]
  const Buffer<T> g_;         // [kQueryBlock, C], as are the next two
  const Buffer<T> gate_;
  const Buffer<T> result_;  // d_gate, then d_q
  Vec<T> lanes_[kQueryBlock];
  T max_[kQueryBlock] = {};
  T inverse_sum_[kQueryBlock] = {};
  T mean_[kQueryBlock];
};

template <typename T>
void backward_as(const Attention& attention, const Gradients& grads) {
  const Schedule schedule(attention);
  const BiasGradients<T> bias_grads(attention, schedule);
  const int64_t parts = schedule.parts;
  const int64_t heads = attention.rows * attention.heads;
  const int64_t sums_size = KeySums<T>::size(attention);
  // Where tasks share a head, each leaves its sums over queries here, to be added in order afterwards.
  const Scratch<T> partial_sums(parts > 1 ? parts * heads * sums_size : 0);

  parallel_workers(schedule.workers, [&](int worker) {
    BackwardWorker<T> state(attention, grads, bias_grads);
    const Scratch<T> own_sums(sums_size);
    const Range tasks = schedule.tasks_of(worker);
    for (int64_t index = tasks.begin; index < tasks.end; ++index) {
      const KeySums<T> sums(attention, parts > 1 ? &partial_sums[index * sums_size] : own_sums.data());
      state.run(index, schedule.tasks[index], sums);
      if (parts == 1) {
        sums.store(attention, grads, schedule.tasks[index]);
      }
    }
  });
  bias_grads.merge_copies();
  if (parts > 1) {
    parallel_for(heads, 1, [&](int64_t begin, int64_t end) {
      for (int64_t head = begin; head < end; ++head) {
        T* const total = &partial_sums[head * sums_size];
        for (int64_t part = 1; part < parts; ++part) {
          add_to(total, &partial_sums[(part * heads + head) * sums_size], sums_size);
        }
        KeySums<T>(attention, total).store(attention, grads, schedule.tasks[head]);
      }
    });
  }
}

}  // namespace

int64_t backward_workspace_bytes(const Attention&) { return 0; }

void backward(const Attention& attention, const Gradients& grads, void*) {
  dispatch_acc(attention.dtype, [&](auto acc) { backward_as<decltype(acc)>(attention, grads); });
}

}  // namespace fusedops::gate_attention

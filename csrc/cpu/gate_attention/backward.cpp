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
        k_(scores_.narrow() ? 0 : attention.keys, width_stride<T>(attention.width), scores_.paired()),
        v_transposed_(scores_.narrow() ? 0 : attention.width, key_stride<T>(attention.keys), scores_.paired()),
        narrow_v_(scores_.narrow() ? attention.keys : 0),
        weights_(kQueryBlock, key_stride<T>(attention.keys)),
        d_scores_(kQueryBlock, weights_.stride),
        g_(kQueryBlock, width_stride<T>(attention.width)),
        g_pairs_(scores_.paired() ? kQueryBlock : 0, g_.stride),
        gate_(kQueryBlock, g_.stride),
        result_(kQueryBlock, g_.stride) {}

  void run(int64_t task_index, const Task& task, const Task* next, const KeySums<T>& sums) {
    scores_.start_task(task);
    const Matrix v = key_side(attention_, attention_.v, task);
    scores_.narrow() ? narrow_v_.fill_from(v) : v_transposed_.fill_from(v.transposed());
    if (grads_.q && !scores_.narrow()) {
      k_.fill_from(key_side(attention_, attention_.k, task));
    }
    for (int64_t query = task.queries.begin; query < task.queries.end; query += kQueryBlock) {
      const Range queries = {query, std::min(query + kQueryBlock, task.queries.end)};
      start_queries(task, queries);
      list_upcoming(Upcoming(attention_, task, next, queries, lookahead_));
      result_.clear();
      const Block block = {task_index, queries, sums, query > task.queries.begin};
      scores_.narrow() ? run_narrow(block) : run_wide(block);
      if (grads_.q) {
        scale_rows(result_, queries.size(), [scale = scores_.scale()](int64_t) { return scale; });
        result_.copy_to(query_side(attention_, grads_.q, task, queries));
      }
    }
  }

 private:
  struct Block {
    int64_t task_index;
    Range queries;
    const KeySums<T>& sums;
    bool sums_begun;
  };

  template <typename Body>
  void for_each_key_block(Body body) const {
    for (int64_t key = 0; key < attention_.keys; key += kKeyBlock) {
      body(Range{key, std::min(key + kKeyBlock, attention_.keys)});
    }
  }

  void list_upcoming(const Upcoming& upcoming) const {
    const void* const out = attention_.gate ? attention_.out : nullptr;
    for (const void* array :
         std::initializer_list<const void*>{attention_.q, grads_.out, attention_.gate, out, grads_.gate, grads_.q}) {
      upcoming.queries_of(array);
    }
    upcoming.next_keys_of(attention_.k);
    upcoming.next_keys_of(attention_.v);
    upcoming.own_keys_of(grads_.k);
    upcoming.own_keys_of(grads_.v);
  }

  // target[C, keys] += left^T @ right
  void add_key_sums(const Block& block, const Buffer<T>& left, const Buffer<T>& right, Range keys, T* target) {
    const int64_t rows = block.queries.size();
    const Matrix padded = Matrix::of(right[0] + keys.begin, rows, round_up(keys.size(), kLanes<T>), right.stride);
    sum_over_queries<T>(left.matrix(rows, attention_.width), padded, scores_.paired(),
                        {target + keys.begin, block.sums.rows.stride}, block.sums_begun, lookahead_);
  }

  void run_wide(const Block& block) {
    const int64_t rows = block.queries.size();
    for_each_key_block([&](Range keys) {
      recompute_weights(block.queries, keys);
      if (grads_.v) {
        add_key_sums(block, g_, weights_, keys, block.sums.v());
      }
      if (needs_d_scores_) {
        differentiate_weights(rows, keys);
      }
    });
    if (!needs_d_scores_) {
      return;
    }
    for (int64_t row = 0; row < rows; row += kLanes<T>) {
      store(mean_ + row, sum_each(lanes_ + row) * load(inverse_sum_ + row));
    }
    for_each_key_block([&](Range keys) {
      const Rows<const T> d_scores = {d_scores_[0] + keys.begin, d_scores_.stride};
      differentiate_scores(rows, keys);
      bias_grads_.add(block.task_index, block.queries, keys, d_scores);
      if (grads_.k) {
        add_key_sums(block, scores_.q(), d_scores_, keys, block.sums.k());
      }
      if (grads_.q) {
        add_weighted(rows, keys, d_scores, k_, result_, lookahead_);
      }
    });
  }

  // Where all the keys and values fit in L1, a few queries at a time go through both sweeps and stay there too.
  void run_narrow(const Block& block) {
    constexpr int64_t kCachedQueries = 4;
    const Range all = block.queries;
    const int64_t step = attention_.keys <= kKeyBlock ? kCachedQueries : kQueryBlock;
    for (int64_t first = all.begin; first < all.end; first += step) {
      const Range queries = {first, std::min(first + step, all.end)};
      const Range rows = {first - all.begin, queries.end - all.begin};
      for_each_key_block([&](Range keys) { weigh_narrow(queries, rows, keys); });
      for_each_key_block([&](Range keys) {
        differentiate_narrow(rows, keys);
        bias_grads_.add(block.task_index, queries, keys, {d_scores_[rows.begin] + keys.begin, d_scores_.stride});
      });
    }
    for_each_key_block([&](Range keys) {
      if (grads_.k) {
        add_key_sums(block, scores_.q(), d_scores_, keys, block.sums.k());
      }
      if (grads_.v) {
        add_key_sums(block, g_, weights_, keys, block.sums.v());
      }
    });
  }

  // recompute_weights and differentiate_weights, in one sweep.
  __attribute__((noinline)) void weigh_narrow(Range queries, Range rows, Range keys) {
    const Rows<const T> pair_bias =
        scores_.pair_biases(queries, keys, {weights_[rows.begin] + keys.begin, weights_.stride});
    const T* const v = narrow_v_.data() + keys.begin * kNarrowWidth<T>;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const NarrowScores<T> scores_at = scores_.of_row(row, keys, pair_bias[row - rows.begin]);
      const NarrowRow<T> g(g_[row]);
      T* const weights = weights_[row] + keys.begin;
      T* const d_weights = d_scores_[row] + keys.begin;
      const T maximum = max_[row];
      Vec<T> dot = lanes_[row];
      for_each_padded_bundle<T>(keys.size(), [&](int64_t key, auto count) __attribute__((always_inline)) {
        const auto scores = scores_at(key, count);
        const auto d_weight = g.dot(v, key, count);
        store(d_weights + key, d_weight);
        const auto weight = softmax_exp(scores - maximum);
        store(weights + key, weight);
        dot += sum_parts(weight * d_weight);
      });
      lanes_[row] = dot;
      lookahead_.fetch_next(kNarrowFetches);
    }
  }

  // differentiate_scores and the product that gives d_q, in one sweep.
  __attribute__((noinline)) void differentiate_narrow(Range rows, Range keys) {
    const T* const k = scores_.narrow_k(keys);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const T* const weights = weights_[row] + keys.begin;
      T* const d_scores = d_scores_[row] + keys.begin;
      const T mean = reduce_sum(lanes_[row]) * inverse_sum_[row];
      NarrowSum<T> d_q;
      for_each_padded_bundle<T>(keys.size(), [&](int64_t key, auto count) __attribute__((always_inline)) {
        const auto d_score = load(weights + key, count) * (load(d_scores + key, count) - mean);
        store(d_scores + key, d_score);
        d_q.add(d_score, k, key);
      });
      d_q.add_to_row(result_[row]);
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
      for_each_padded_bundle<T>(rows * g_.stride, [&](int64_t index, auto count) {
        const auto open = sigmoid(load(gate + index, count));
        const auto d_out = load(g + index, count);
        store(result + index, d_out * load(result + index, count) * (T(1) - open));
        store(g + index, d_out * open);
      });
      if (grads_.gate) {
        result_.copy_to(query_side(attention_, grads_.gate, task, queries));
      }
    }
    scale_rows(g_, rows, [&](int64_t row) { return inverse_sum_[row]; });
    if (scores_.paired()) {
      fill_with_pairs(g_pairs_, g_.matrix(rows, attention_.width));
    }
  }

  // weights_ = e
  __attribute__((noinline)) void recompute_weights(Range queries, Range keys) const {
    const Rows<T> weights = {weights_[0] + keys.begin, weights_.stride};
    const T* const maxima = max_;
    const auto exponentiate = [=](int64_t row, int64_t col, auto& tile) __attribute__((always_inline)) {
      constexpr Several<std::extent_v<std::remove_reference_t<decltype(tile)>, 1>> kCount;
      FUSEDOPS_UNROLL
      for (int tile_row = 0; tile_row < kScoreRows; ++tile_row) {
        const auto scores = generate<T>(kCount, [&](int offset) { return tile[tile_row][offset / kLanes<T>]; });
        store(weights[row + tile_row] + col, softmax_exp(scores - maxima[row + tile_row]));
      }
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
    const Buffer<T>& g = scores_.paired() ? g_pairs_ : g_;
    for_each_score_tile(rows, keys.size(), v_transposed_.after(g, attention_.width, keys.begin), keep);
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
  const Factor<T> k_;
  const Factor<T> v_transposed_;
  const NarrowHead<T> narrow_v_;
  const Buffer<T> weights_;   // [kQueryBlock, K]
  const Buffer<T> d_scores_;  // [kQueryBlock, K]
  const Buffer<T> g_;         // [kQueryBlock, C], as are the next three
  const Buffer<T> g_pairs_;
  const Buffer<T> gate_;
  const Buffer<T> result_;  // d_gate, then d_q
  Vec<T> lanes_[kQueryBlock];
  T max_[kQueryBlock] = {};
  T inverse_sum_[kQueryBlock] = {};
  T mean_[kQueryBlock];
  Lookahead lookahead_;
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
      state.run(index, schedule.tasks[index], schedule.after(index, tasks), sums);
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
          add_row(&partial_sums[(part * heads + head) * sums_size], total, sums_size);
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

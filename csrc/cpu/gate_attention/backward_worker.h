// One thread's part in the backward. With e = exp(s - max) and g = d_out * sigmoid(gate) / sum:
//   d_gate   = d_out * out * (1 - sigmoid(gate))
//   d_p      = g @ v^T
//   d_s      = e * (d_p - mean),  mean[i] = (sum over j of e[i, j] * d_p[i, j]) / sum[i]
//   d_v      = e^T @ g,   d_k = d_s^T @ q / sqrt(C),   d_q = d_s @ k / sqrt(C)
//
// `mean` also equals d_out . out / sum, but only this form cancels d_p exactly where one key takes all the attention.
// So a block of queries keeps e and d_p for all the worker's keys, and goes over them twice.
#pragma once

#include "cpu/gate_attention/bias_gradients.h"
#include "cpu/gate_attention/scores.h"

namespace fusedops::gate_attention {

// d_k^T and d_v^T of a task, one above the other.
template <typename T>
struct KeySums {
  Rows<T> rows;
  int64_t width;

  static int64_t size(int64_t width, int64_t keys) { return 2 * width * key_stride<T>(keys); }

  // Within an array that has them for all the keys of every task, from `key` on.
  static KeySums of_task(const Attention& attention, T* all, int64_t task, int64_t key = 0) {
    return {{all + task * size(attention.width, attention.keys) + key, key_stride<T>(attention.keys)}, attention.width};
  }

  T* k() const { return rows[0]; }
  T* v() const { return rows[width]; }

  void store(const Attention& attention, const Gradients& grads, const Task& task) const {
    for (const auto& [sums, grad] : {std::pair(k(), grads.k), std::pair(v(), grads.v)}) {
      if (grad) {
        copy_matrix(Matrix::of(sums, width, task.keys.size(), rows.stride).transposed(),
                    key_side(attention, grad, task));
      }
    }
  }
};

// Some queries of a task, at most kQueryBlock.
struct QueryBlock {
  int64_t task_index;
  const Task* next;  // the team's next task, or null
  Range queries;
};

// Takes one member's span of the keys through blocks of queries, which must come in order.
template <typename T>
class BackwardWorker {
 public:
  // Where tasks share a head, each leaves its KeySums in `partial_sums`, which is otherwise null.
  BackwardWorker(const Attention& attention, const Gradients& grads, const BiasGradients<T>& bias_grads,
                 const Schedule& schedule, int member, T* partial_sums)
      : attention_(attention),
        grads_(grads),
        bias_grads_(bias_grads),
        schedule_(schedule),
        member_(member),
        span_(schedule.keys_of(member)),
        partial_sums_(partial_sums),
        needs_d_scores_(grads.q || grads.k || !bias_grads.empty()),
        scores_(attention, span_.size()),
        k_(scores_.narrow() ? 0 : span_.size(), width_stride<T>(attention.width), scores_.paired()),
        v_transposed_(scores_.narrow() ? 0 : attention.width, key_stride<T>(span_.size()), scores_.paired()),
        narrow_v_(scores_.narrow() ? span_.size() : 0),
        weights_(kQueryBlock, key_stride<T>(span_.size())),
        d_scores_(kQueryBlock, weights_.stride),
        g_(kQueryBlock, width_stride<T>(attention.width)),
        g_pairs_(scores_.paired() ? kQueryBlock : 0, g_.stride),
        gate_(kQueryBlock, g_.stride),
        result_(kQueryBlock, g_.stride),
        own_sums_(partial_sums ? 0 : KeySums<T>::size(attention.width, span_.size())) {}

  // Call it first, on the thread that will do the work.
  void clear() const {
    clear_all(scores_, k_, v_transposed_, narrow_v_, weights_, d_scores_, g_, g_pairs_, gate_, result_);
  }

  // Both sweeps, for a worker that has all the keys.
  void run_alone(const QueryBlock& block) {
    start_block(block);
    // Where all of a narrow head fits in L1, a few queries at a time go through both sweeps and stay there too.
    constexpr int64_t kCachedQueries = 4;
    const int64_t step = scores_.narrow() && span_.size() <= kKeyBlock ? kCachedQueries : kQueryBlock;
    for (int64_t row = 0; row < queries_.size(); row += step) {
      const Range rows = {row, std::min(row + step, queries_.size())};
      weigh(rows);
      differentiate(rows);
    }
    finish_block();
    if (grads_.q) {
      result_.copy_to(query_side(attention_, grads_.q, task_, queries_));
    }
  }

  // A team's first sweep. `dots`, [kQueryBlock], gets each query's sum of e * d_p over this member's keys.
  void first_sweep(const QueryBlock& block, T* dots) {
    start_block(block);
    weigh({0, queries_.size()});
    for (int64_t row = 0; row < kQueryBlock; row += kLanes<T>) {
      store(dots + row, sum_each(lanes_ + row));
    }
  }

  // Takes the sum of all members' dots. Returns this member's term of d_q, which the next block overwrites.
  const Buffer<T>& second_sweep(const T* dots) {
    for (int64_t row = 0; row < kQueryBlock; ++row) {
      lanes_[row] = first_lanes(broadcast(dots[row]), 1);
    }
    differentiate({0, queries_.size()});
    finish_block();
    return result_;
  }

 private:
  template <typename Body>
  void for_each_key_block(Body body) const {
    for (int64_t key = 0; key < span_.size(); key += kKeyBlock) {
      body(Range{key, std::min(key + kKeyBlock, span_.size())});
    }
  }

  void start_block(const QueryBlock& block) {
    queries_ = block.queries;
    if (block.task_index != task_index_) {
      start_task(block.task_index);
    }
    start_queries(task_, queries_);
    const Task next = block.next ? block.next->with_keys(span_) : Task{};
    list_upcoming(Upcoming(attention_, task_, block.next ? &next : nullptr, queries_, lookahead_));
    result_.clear();
  }

  void start_task(int64_t index) {
    task_index_ = index;
    task_ = schedule_.tasks[index].with_keys(span_);
    sums_ = partial_sums_ ? KeySums<T>::of_task(attention_, partial_sums_, index, span_.begin)
                          : KeySums<T>{{own_sums_.data(), weights_.stride}, attention_.width};
    scores_.start_task(task_);
    const Matrix v = key_side(attention_, attention_.v, task_);
    scores_.narrow() ? narrow_v_.fill_from(v) : v_transposed_.fill_from(v.transposed());
    if (grads_.q && !scores_.narrow()) {
      k_.fill_from(key_side(attention_, attention_.k, task_));
    }
  }

  void finish_block() {
    if (scores_.narrow()) {
      for_each_key_block([&](Range keys) {
        if (grads_.k) {
          add_key_sums(scores_.q(), d_scores_, keys, sums_.k());
        }
        if (grads_.v) {
          add_key_sums(g_, weights_, keys, sums_.v());
        }
      });
    }
    if (grads_.q) {
      scale_rows(result_, queries_.size(), [scale = scores_.scale()](int64_t) { return scale; });
    }
    if (!partial_sums_ && queries_.end == task_.queries.end) {
      sums_.store(attention_, grads_, task_);
    }
  }

  // Members share the queries, so one of them writes d_gate.
  void* own_grad_gate() const { return member_ == 0 ? grads_.gate : nullptr; }

  void list_upcoming(const Upcoming& upcoming) const {
    const void* const out = own_grad_gate() ? attention_.out : nullptr;
    for (const void* array :
         std::initializer_list<const void*>{attention_.q, grads_.out, attention_.gate, out, own_grad_gate(),
                                            schedule_.members == 1 ? grads_.q : nullptr}) {
      upcoming.queries_of(array);
    }
    upcoming.next_keys_of(attention_.k);
    upcoming.next_keys_of(attention_.v);
    upcoming.own_keys_of(grads_.k);
    upcoming.own_keys_of(grads_.v);
  }

  // target[C, keys] += left^T @ right
  void add_key_sums(const Buffer<T>& left, const Buffer<T>& right, Range keys, T* target) {
    const int64_t rows = queries_.size();
    const Matrix padded = Matrix::of(right[0] + keys.begin, rows, round_up(keys.size(), kLanes<T>), right.stride);
    sum_over_queries<T>(left.matrix(rows, attention_.width), padded, scores_.paired(),
                        {target + keys.begin, sums_.rows.stride}, queries_.begin > task_.queries.begin, lookahead_);
  }

  Range queries_at(Range rows) const { return {queries_.begin + rows.begin, queries_.begin + rows.end}; }

  // The first sweep: e, d_p, and in lanes_ the sum of their products. Unless the head is narrow, `rows` must be all.
  void weigh(Range rows) {
    for_each_key_block([&](Range keys) {
      if (scores_.narrow()) {
        return weigh_narrow(queries_at(rows), rows, keys);
      }
      recompute_weights(queries_, keys);
      if (grads_.v) {
        add_key_sums(g_, weights_, keys, sums_.v());
      }
      if (needs_d_scores_) {
        differentiate_weights(rows.size(), keys);
      }
    });
  }

  // The second sweep: d_s, and what is made from it.
  void differentiate(Range rows) {
    if (scores_.narrow()) {
      for_each_key_block([&](Range keys) {
        differentiate_narrow(rows, keys);
        bias_grads_.add(task_index_, member_, queries_at(rows), keys,
                        {d_scores_[rows.begin] + keys.begin, d_scores_.stride});
      });
    } else if (needs_d_scores_) {
      differentiate_wide(rows.size());
    }
  }

  void differentiate_wide(int64_t rows) {
    for (int64_t row = 0; row < rows; row += kLanes<T>) {
      store(mean_ + row, sum_each(lanes_ + row) * load(inverse_sum_ + row));
    }
    for_each_key_block([&](Range keys) {
      const Rows<const T> d_scores = {d_scores_[0] + keys.begin, d_scores_.stride};
      differentiate_scores(rows, keys);
      bias_grads_.add(task_index_, member_, queries_, keys, d_scores);
      if (grads_.k) {
        add_key_sums(scores_.q(), d_scores_, keys, sums_.k());
      }
      if (grads_.q) {
        add_weighted(rows, keys, d_scores, k_, result_, lookahead_);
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
      if (own_grad_gate()) {
        result_.fill_from(query_side(attention_, attention_.out, task, queries));
      }
      T* const g = g_[0];
      T* const result = result_[0];
      const T* const gate = gate_[0];
      for_each_padded_bundle<T>(rows * g_.stride, [&](int64_t index, auto count) {
        const auto open = sigmoid(load(gate + index, count));
        const auto d_out = load(g + index, count);
        store(result + index, d_out * load(result + index, count) * (T(1) - open));
        store(g + index, d_out * open);
      });
      if (own_grad_gate()) {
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
  const Schedule& schedule_;
  const int member_;
  const Range span_;
  T* const partial_sums_;
  const bool needs_d_scores_;
  Scores<T> scores_;
  const Factor<T> k_;
  const Factor<T> v_transposed_;
  const NarrowHead<T> narrow_v_;
  const Buffer<T> weights_;   // [kQueryBlock, span]
  const Buffer<T> d_scores_;  // [kQueryBlock, span]
  const Buffer<T> g_;         // [kQueryBlock, C], as are the next three
  const Buffer<T> g_pairs_;
  const Buffer<T> gate_;
  const Buffer<T> result_;  // d_gate, then d_q
  const Scratch<T> own_sums_;
  int64_t task_index_ = -1;
  Task task_ = {};
  Range queries_ = {};
  KeySums<T> sums_ = {};
  Vec<T> lanes_[kQueryBlock];
  T max_[kQueryBlock] = {};
  T inverse_sum_[kQueryBlock] = {};
  T mean_[kQueryBlock];
  Lookahead lookahead_;
};

}  // namespace fusedops::gate_attention

// One thread's part in the backward. With e = exp(s - max), dropout's factors f, and g = d_out * sigmoid(gate) / sum:
//   d_gate   = d_out * out * (1 - sigmoid(gate))
//   d_p      = f * (g @ v^T)
//   d_s      = e * (d_p - mean),  mean[i] = (sum over j of e[i, j] * d_p[i, j]) / sum[i]
//   d_v      = (e * f)^T @ g,   d_k = scale * d_s^T @ q,   d_q = scale * d_s @ k
//
// `mean` also equals d_out . out / sum, but only this form cancels d_p exactly where one key takes all the attention.
// So a block of queries keeps e and d_p for all the worker's keys, and goes over them twice. Between the sweeps, the
// sign of e says whether it was dropped.
#pragma once

#include <cmath>
#include <limits>

#include <fusedops/detail/cpu/dropout_mask.h>
#include <fusedops/detail/cpu/zero_rows.h>

#include "cpu/attention/bias_gradients.h"
#include "cpu/attention/key_gradients.h"
#include "cpu/attention/scores.h"

namespace fusedops::attention {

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
  BackwardWorker(const Attention& attention, const Gradients& grads, const BiasGradients<T>& bias_grads,
                 const KeyGradients<T>& key_grads, const Schedule& schedule, int member)
      : attention_(attention),
        grads_(grads),
        bias_grads_(bias_grads),
        key_grads_(key_grads),
        schedule_(schedule),
        member_(member),
        span_(schedule.keys_of(member)),
        needs_d_scores_(grads.q || grads.k || !bias_grads.empty()),
        scores_(attention, span_.size()),
        k_(scores_.narrow() ? 0 : span_.size(), scores_.q().stride, scores_.paired()),
        v_transposed_(scores_.narrow() ? 0 : attention.value_width(), key_stride<T>(span_.size()), scores_.paired()),
        narrow_v_(scores_.narrow() ? span_.size() : 0),
        weights_(kQueryBlock, key_stride<T>(span_.size())),
        d_scores_(kQueryBlock, weights_.stride),
        g_(kQueryBlock, width_stride<T>(attention, attention.value_width())),
        g_pairs_(scores_.paired() ? kQueryBlock : 0, g_.stride),
        gate_(kQueryBlock, g_.stride),
        result_(kQueryBlock, scores_.q().stride),
        own_sums_(key_grads.any_whole() ? KeySums<T>::size(attention, span_.size()) : 0),
        mask_(attention.dropout, kKeyBlock) {}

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
      result_.copy_to(query_side(grads_.q, task_, block_));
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
    std::for_each(key_blocks_.begin(), key_blocks_.end(), body);
  }

  void start_block(const QueryBlock& block) {
    block_ = queries_ = block.queries;
    if (block.task_index != task_index_) {
      start_task(block.task_index);
    }
    if (attention_.skips_hidden) {
      queries_.end = queries_.begin + end_of_live_rows(query_side(grads_.out, task_, block_));
    }
    start_queries(task_, queries_);
    key_blocks_.clear();
    for (int64_t key = 0; key < span_.size() && queries_.size() > 0; key += kKeyBlock) {
      if (const Range keys = scores_.visible(queries_, {key, std::min(key + kKeyBlock, span_.size())});
          keys.size() > 0) {
        key_blocks_.push_back(keys);
      }
    }
    const Task next = block.next ? block.next->with_keys(span_) : Task{};
    list_upcoming(Upcoming(attention_, task_, block.next ? &next : nullptr, block_, lookahead_));
    result_.clear();
  }

  void start_task(int64_t index) {
    task_index_ = index;
    task_ = schedule_.tasks[index].with_keys(span_);
    run_ = key_grads_.run_of(index);
    sums_ =
        run_.is_whole() ? KeySums<T>{attention_, own_sums_.data(), span_.size()} : key_grads_.part(run_, span_.begin);
    if (attention_.skips_hidden && index == run_.tasks.begin) {
      sums_.clear(span_.size());
    }
    if (!scores_.holds_keys_of(task_)) {
      const Matrix v = key_side(attention_, attention_.v, task_);
      scores_.narrow() ? narrow_v_.fill_from(v) : v_transposed_.fill_from(v.transposed());
      if (grads_.q && !scores_.narrow()) {
        k_.fill_from(key_side(attention_, attention_.k, task_));
      }
    }
    scores_.start_task(task_);
  }

  void finish_block() {
    if (scores_.narrow()) {
      for_each_key_block([&](Range keys) {
        if (grads_.k) {
          add_to_d_k(keys);
        }
        if (grads_.v) {
          add_to_d_v(weights_, keys);
        }
      });
    }
    if (grads_.q) {
      scale_rows(result_, queries_.size(), [scale = scores_.scale()](int64_t) { return scale; });
    }
    if (run_.is_whole() && task_index_ + 1 == run_.tasks.end && block_.end == task_.queries.end) {
      sums_.store(attention_, grads_, task_);
    }
  }

  // Members share the queries, so one of them writes d_gate.
  bool writes_d_gate() const { return member_ == 0 && grads_.gate; }

  void list_upcoming(const Upcoming& upcoming) const {
    for (const Heads* array : {&attention_.q, &grads_.out, &attention_.gate}) {
      upcoming.queries_of(*array);
    }
    if (writes_d_gate()) {
      upcoming.queries_of(attention_.out);
      upcoming.queries_of(grads_.gate);
    }
    if (schedule_.members == 1) {
      upcoming.queries_of(grads_.q);
    }
    upcoming.softmax<T>();
    upcoming.next_keys_of(attention_.k);
    upcoming.next_keys_of(attention_.v);
    upcoming.own_keys_of(grads_.k);
    upcoming.own_keys_of(grads_.v);
  }

  // target[width, keys] += left^T @ right
  void add_key_sums(const Buffer<T>& left, int64_t width, const Buffer<T>& right, Range keys, Rows<T> target) {
    const int64_t rows = queries_.size();
    const Matrix padded = Matrix::of(right[0] + keys.begin, rows, round_up(keys.size(), kLanes<T>), right.stride);
    const bool begun =
        attention_.skips_hidden || task_index_ > run_.tasks.begin || queries_.begin > task_.queries.begin;
    sum_over_queries<T>(left.matrix(rows, width), padded, scores_.paired(), {target.data + keys.begin, target.stride},
                        begun, lookahead_);
  }

  void add_to_d_k(Range keys) { add_key_sums(scores_.q(), attention_.width(), d_scores_, keys, sums_.k); }

  void add_to_d_v(const Buffer<T>& kept, Range keys) {
    add_key_sums(g_, attention_.value_width(), kept, keys, sums_.v);
  }

  Range queries_at(Range rows) const { return {queries_.begin + rows.begin, queries_.begin + rows.end}; }

  // The first sweep: e, d_p, and in lanes_ the sum of their products. Unless the head is narrow, `rows` must be all.
  void weigh(Range rows) {
    for_each_key_block([&](Range keys) {
      if (scores_.narrow()) {
        return weigh_narrow(queries_at(rows), rows, keys);
      }
      recompute_weights(queries_, keys);
      const Buffer<T>& kept = attention_.dropout.drops() ? drop(keys) : weights_;
      if (grads_.v) {
        add_to_d_v(kept, keys);
      }
      if (needs_d_scores_) {
        differentiate_weights(kept, rows.size(), keys);
      }
    });
  }

  // The second sweep: d_s, and what is made from it.
  void differentiate(Range rows) {
    if (scores_.narrow()) {
      for_each_key_block([&](Range keys) {
        with_bias_gradient(rows, keys, [&](Rows<T> d_bias) { differentiate_narrow(rows, keys, d_bias); });
      });
    } else if (needs_d_scores_) {
      differentiate_wide(rows.size());
    }
  }

  // `form_d_scores` is given the rows of the biases' gradient if it can add to them on its way, and otherwise null.
  template <typename Body>
  void with_bias_gradient(Range rows, Range keys, Body form_d_scores) const {
    const Rows<T> d_bias = bias_grads_.sole_target(task_index_, member_, queries_at(rows), keys);
    form_d_scores(d_bias);
    if (!d_bias.data) {
      bias_grads_.add(task_index_, member_, queries_at(rows), keys,
                      {d_scores_[rows.begin] + keys.begin, d_scores_.stride});
    }
  }

  void differentiate_wide(int64_t rows) {
    for (int64_t row = 0; row < rows; row += kLanes<T>) {
      store(mean_ + row, sum_each(lanes_ + row) * load(inverse_sum_ + row));
    }
    for_each_key_block([&](Range keys) {
      const Rows<const T> d_scores = {d_scores_[0] + keys.begin, d_scores_.stride};
      with_bias_gradient({0, rows}, keys, [&](Rows<T> d_bias) { differentiate_scores(rows, keys, d_bias); });
      if (grads_.k) {
        add_to_d_k(keys);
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
        const auto [product, d_weight] = scores_at.q.dot_beside(scores_at.k, g, v, key, count);
        store(d_weights + key, d_weight);
        const auto weight = softmax_exp(scores_at.biased(product, key, count) - maximum);
        store(weights + key, weight);
        dot += sum_parts(weight * d_weight);
      });
      lanes_[row] = dot;
      lookahead_.fetch_next(kNarrowFetches);
    }
  }

  // differentiate_scores and the product that gives d_q, in one sweep.
  __attribute__((noinline)) void differentiate_narrow(Range rows, Range keys, Rows<T> d_bias) {
    const T* const k = scores_.narrow_k(keys);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const T* const weights = weights_[row] + keys.begin;
      T* const d_scores = d_scores_[row] + keys.begin;
      const T mean = reduce_sum(lanes_[row]) * inverse_sum_[row];
      NarrowSum<T> d_q;
      for_each_padded_bundle<T>(keys.size(), [&](int64_t key, auto count) __attribute__((always_inline)) {
        const auto d_score = load(weights + key, count) * (load(d_scores + key, count) - mean);
        store(d_scores + key, d_score);
        if (d_bias.data) {
          T* const target = d_bias[row - rows.begin] + key;
          store(target, load(target, count) + d_score);
        }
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
      if (attention_.skips_hidden && !std::isfinite(max_[row] + inverse_sum_[row])) {
        silence_if_dead(row);
      }
    }
    std::fill_n(lanes_, kQueryBlock, Vec<T>{});
    if (scores_.narrow()) {
      g_.clear();  // a narrow product reads the padding, where the last block's 1 / sum may have left a NaN
    }
    g_.fill_from(query_side(grads_.out, task, queries));
    if (attention_.gate) {
      gate_.fill_from(query_side(attention_.gate, task, queries));
      if (writes_d_gate()) {
        result_.fill_from(query_side(attention_.out, task, queries));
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
      if (writes_d_gate()) {
        result_.copy_to(query_side(grads_.gate, task, queries));
      }
    }
    scale_rows(g_, rows, [&](int64_t row) { return inverse_sum_[row]; });
    if (scores_.paired()) {
      fill_with_pairs(g_pairs_, g_.matrix(rows, attention_.value_width()));
    }
  }

  // A query without a gradient in the middle of a block goes through the products. Its NaN must not.
  void silence_if_dead(int64_t row) {
    if (end_of_live_rows(query_side(grads_.out, task_, queries_at({row, row + 1}))) == 0) {
      scores_.clear_query(row);
      max_[row] = std::numeric_limits<T>::max();
      inverse_sum_[row] = 0;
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

  // Returns e * f, which borrows d_scores_, and makes e negative where f is 0.
  __attribute__((noinline)) const Buffer<T>& drop(Range keys) const {
    const int64_t first = score_row(attention_, task_, queries_.begin, attention_.first_row);
    for (int64_t row = 0; row < queries_.size(); ++row) {
      const auto factors = mask_.draw(first + row, span_.begin + keys.begin, keys.size());
      T* const weights = weights_[row] + keys.begin;
      T* const kept = d_scores_[row] + keys.begin;
      for (int64_t key = 0; key < keys.size(); key += kLanes<T>) {
        const Vec<T> weight = load(weights + key);
        const Vec<T> factor = factors[key];
        store(kept + key, weight * factor);
        store(weights + key, factor == T(0) ? -weight : weight);
      }
    }
    return d_scores_;
  }

  // d_scores_ = g @ v^T, and lanes_ += e * d_p. `kept` is e * f.
  __attribute__((noinline)) void differentiate_weights(const Buffer<T>& kept, int64_t rows, Range keys) {
    const Rows<const T> weights = {kept[0] + keys.begin, kept.stride};
    const Rows<T> d_weights = {d_scores_[0] + keys.begin, weights.stride};
    Vec<T>* const dots = lanes_;
    const auto keep = [=](int64_t row, int64_t col, auto& tile) __attribute__((always_inline)) {
      Vec<T> tile_dots[kScoreRows];
      for_each_in_tile(tile, [&](int tile_row, int vector, Vec<T> d_weight) __attribute__((always_inline)) {
        const int64_t key = col + vector * kLanes<T>;
        tile_dots[tile_row] = fma(load(weights[row + tile_row] + key), d_weight,
                                  vector == 0 ? dots[row + tile_row] : tile_dots[tile_row]);
        store(d_weights[row + tile_row] + key, d_weight);
      });
      std::memcpy(dots + row, tile_dots, sizeof(tile_dots));
    };
    const Buffer<T>& g = scores_.paired() ? g_pairs_ : g_;
    for_each_score_tile(rows, keys.size(), v_transposed_.after(g, attention_.value_width(), keys.begin), keep);
  }

  // d_scores_ = d_s
  __attribute__((noinline)) void differentiate_scores(int64_t rows, Range keys, Rows<T> d_bias) const {
    for (int64_t row = 0; row < rows; ++row) {
      const T* const weights = weights_[row];
      T* const d_scores = d_scores_[row];
      const T mean = mean_[row];
      const auto keep = [=](int64_t key, Vec<T> d_score) {
        store(d_scores + key, d_score);
        if (d_bias.data) {
          T* const target = d_bias[row] + (key - keys.begin);
          store(target, load(target) + d_score);
        }
      };
      if (attention_.dropout.drops()) {
        const Vec<T> scale = broadcast(T(attention_.dropout.scale));
        for (int64_t key = keys.begin; key < keys.end; key += kLanes<T>) {
          // The product is rounded as in `mean`, which it must cancel: a blend keeps it out of a fused subtraction.
          const Vec<T> weight = load(weights + key);
          const Vec<T> d_weight = weight > T(0) ? scale * load(d_scores + key) : Vec<T>{};
          keep(key, abs(weight) * (d_weight - mean));
        }
        continue;
      }
#pragma GCC unroll 4
      for (int64_t key = keys.begin; key < keys.end; key += kLanes<T>) {
        keep(key, load(weights + key) * (load(d_scores + key) - mean));
      }
    }
  }

  const Attention& attention_;
  const Gradients& grads_;
  const BiasGradients<T>& bias_grads_;
  const KeyGradients<T>& key_grads_;
  const Schedule& schedule_;
  const int member_;
  const Range span_;
  const bool needs_d_scores_;
  Scores<T> scores_;
  const Factor<T> k_;
  const Factor<T> v_transposed_;
  const NarrowHead<T> narrow_v_;
  const Buffer<T> weights_;   // [kQueryBlock, span]
  const Buffer<T> d_scores_;  // [kQueryBlock, span]
  const Buffer<T> g_;         // [kQueryBlock, V], as are the next two
  const Buffer<T> g_pairs_;
  const Buffer<T> gate_;
  const Buffer<T> result_;  // [kQueryBlock, C]: d_gate, then d_q
  const Scratch<T> own_sums_;
  const DropoutMask<T> mask_;
  int64_t task_index_ = -1;
  Task task_ = {};
  Range block_ = {};
  Range queries_ = {};             // the block, without the queries at its end whose d_out is zero
  std::vector<Range> key_blocks_;  // those that the queries see
  KeyRun run_ = {};
  KeySums<T> sums_;
  Vec<T> lanes_[kQueryBlock];
  T max_[kQueryBlock] = {};
  T inverse_sum_[kQueryBlock] = {};
  T mean_[kQueryBlock];
  Lookahead lookahead_;
};

}  // namespace fusedops::attention

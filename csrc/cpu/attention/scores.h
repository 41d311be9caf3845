// The scores of one head, a block at a time. Both passes get them here, and so get the same bits.
#pragma once

#include <iterator>

#include "cpu/attention/bias_slice.h"
#include "cpu/attention/narrow.h"
#include "cpu/attention/products.h"
#include "cpu/attention/schedule.h"

namespace fusedops::attention {

// Makes the lanes from `first` on -inf. Adding -inf would not hide a NaN or an infinity.
template <typename V>
FUSEDOPS_INLINE V hide_from(V scores, int64_t first) {
  return first_lanes(scores, int(first), broadcast(kHidden<Element<V>>));
}

// The scores of one query of a narrow head, against some vectors of keys from `key` on.
template <typename T>
struct NarrowScores {
  NarrowRow<T> q;
  const T* k;
  const T* key_bias;
  const T* pair_bias;
  int64_t seen;  // how many keys come before those that the query cannot see

  // From q's dot products with those keys.
  template <int Count>
  FUSEDOPS_INLINE Bundle<Vec<T>, Count> biased(const Bundle<Vec<T>, Count>& product, int64_t key,
                                               Several<Count> count) const {
    const auto scores = product + load(key_bias + key, count) + load(pair_bias + key, count);
    if (key + Count * kLanes<T> <= seen) {
      return scores;
    }
    return generate<T>(count,
                       [&](int offset) { return hide_from(scores.parts[offset / kLanes<T>], seen - key - offset); });
  }
};

template <typename T>
class Scores {
 public:
  // For tasks of up to `keys` keys. Every range of keys below counts from the task's first.
  Scores(const Attention& attention, int64_t keys);

  // Call it before the first task, and before one with fewer keys than the last.
  void clear() const { clear_all(q_, k_transposed_, q_pairs_, narrow_k_, no_bias_); }

  // Whether the last task had the same keys, as the heads of a group do. They are then packed already.
  bool holds_keys_of(const Task& task) const {
    return task.row == last_.row && task.head / attention_.group == last_.head / attention_.group &&
           task.keys.begin == last_.keys.begin;
  }

  void start_task(const Task& task);
  void start_queries(const Task& task, Range queries);

  // Makes one of the block's queries zero.
  void clear_query(int64_t row) const {
    std::fill_n(q_[row], q_.stride, T(0));
    if (paired()) {
      std::fill_n(q_pairs_[row], q_pairs_.stride, T(0));
    }
  }

  // What is left of a block of keys, without those at either end that none of the queries sees. It may be empty.
  Range visible(Range queries, Range keys) const;

  // [kQueryBlock, C], already scaled.
  const Buffer<T>& q() const { return q_; }
  T scale() const { return scale_; }
  bool paired() const { return k_transposed_.paired; }

  // Calls epilogue(row, col, tile) for the tiles of a block, with -inf past the last key. `block` is where the caller
  // will put its results; it may hold the biases until then.
  template <typename Epilogue>
  FUSEDOPS_INLINE void for_each_tile(Range queries, Range keys, Rows<T> block, Epilogue epilogue) const {
    const T* const key_bias = key_bias_[0] + keys.begin;
    const Rows<const T> pair_bias = pair_biases(queries, keys, block);
    const int64_t seen = seen_keys(queries.begin, keys);
    const auto add_biases = [=](int64_t row, int64_t col, auto& tile) __attribute__((always_inline)) {
      for_each_in_tile(tile, [&](int tile_row, int vector, Vec<T>& score) __attribute__((always_inline)) {
        const int64_t key = col + vector * kLanes<T>;
        score = score + load(key_bias + key) + load(pair_bias[row + tile_row] + key);
      });
      if (col + std::ssize(tile[0]) * kLanes<T> > seen + row) {
        for_each_in_tile(tile, [&](int tile_row, int vector, Vec<T>& score) __attribute__((always_inline)) {
          score = hide_from(score, seen + row + tile_row - col - vector * kLanes<T>);
        });
      }
      epilogue(row, col, tile);
    };
    const ScoreProduct<T> product =
        k_transposed_.after(paired() ? q_pairs_ : q_, attention_.width(), keys.begin, scale_);
    for_each_score_tile(queries.size(), keys.size(), product, add_biases);
  }

  // The sum of the biases that vary with the query: in place if it can be, otherwise in `block`.
  Rows<const T> pair_biases(Range queries, Range keys, Rows<T> block) const;

  // A narrow head has these in place of for_each_tile. Keys count from keys.begin, and `pair_bias` is the query's.
  bool narrow() const { return narrow_; }
  const T* narrow_k(Range keys) const { return narrow_k_.data() + keys.begin * kNarrowWidth<T>; }
  FUSEDOPS_INLINE NarrowScores<T> of_row(int64_t row, Range keys, const T* pair_bias) const {
    return {NarrowRow<T>(q_[row]), narrow_k(keys), key_bias_[0] + keys.begin, pair_bias,
            seen_keys(first_query_ + row, keys)};
  }

 private:
  bool hides(Range queries, Range keys) const;

  // How many of a block of keys `causal` lets a query see. It may be negative, or more than there are.
  int64_t seen_keys(int64_t query, Range keys) const {
    return attention_.causal ? std::min(query + 1 - last_.keys.begin - keys.begin, kKeyBlock) : kKeyBlock;
  }

  const Attention& attention_;
  const bool narrow_;
  const T scale_;
  const Buffer<T> q_;
  const Factor<T> k_transposed_;
  const Buffer<T> q_pairs_;  // unscaled
  const NarrowHead<T> narrow_k_;
  const Buffer<T> key_bias_;  // the sum of the biases that all queries share
  const Buffer<T> no_bias_;
  int64_t first_query_ = 0;
  Task last_ = {-1, 0, {}, {}};
  int pair_count_ = 0;
  BiasSlice pairs_[kMaxBiases];
};

}  // namespace fusedops::attention

// Heads of half a vector or less, such as 8 floats beside AVX-512.
//
// Products this shallow would spend their time loading and storing tiles, and lanes across the head would be half
// empty. So a query's channels stay in registers, one to each, and sweep over the keys.
#pragma once

#include "cpu/attention/tiles.h"

namespace fusedops::attention {

template <typename T>
static constexpr int kNarrowWidth = kLanes<T> / 2;

// Lines fetched ahead after each sweep: with two sweeps a query, enough for a line of each array.
inline constexpr int kNarrowFetches = 5;

// Half a vector, and zeros above it. Widened in a register: a load that spans two recent stores waits for both to
// finish.
template <typename T, int... Lane>
FUSEDOPS_INLINE Vec<T> load_half(const T* source, std::integer_sequence<int, Lane...>) {
  typename VectorOf<T, kVectorBytes / 2>::type half;
  std::memcpy(&half, source, sizeof(half));
  return __builtin_shufflevector(half, decltype(half){}, Lane...);
}

template <typename T>
FUSEDOPS_INLINE Vec<T> load_half(const T* source) {
  return load_half(source, std::make_integer_sequence<int, kLanes<T>>{});
}

// target = source^T, for a `target` of [keys, C].
template <typename T>
void store_transposed(Rows<T> source, const Matrix target) {
  int64_t key = 0;
  for (; has_half_rows<T>(target) && key + kLanes<T> <= target.rows; key += kLanes<T>) {
    Vec<T> squares[kNarrowWidth<T>];
    FUSEDOPS_UNROLL
    for (int channel = 0; channel < kNarrowWidth<T>; ++channel) {
      squares[channel] = load(source[channel] + key);
    }
    transpose(squares);
    FUSEDOPS_UNROLL
    for (int row = 0; row < kNarrowWidth<T>; ++row) {
      const Vec<T> high = interleave<kNarrowWidth<T>, 1>(squares[row], squares[row]);
      std::memcpy(target.at<T>(key + row), &squares[row], kVectorBytes / 2);
      std::memcpy(target.at<T>(key + row + kNarrowWidth<T>), &high, kVectorBytes / 2);
    }
  }
  const Matrix rest = target.row_range(key, target.rows - key);
  copy_matrix(Matrix::of(source.data + key, rest.cols, rest.rows, source.stride).transposed(), rest);
}

// The keys or the values of one head as [K / lanes, kNarrowWidth, lanes], padded with zeros.
template <typename T>
class NarrowHead {
 public:
  explicit NarrowHead(int64_t keys) : panels_(ceil_div(keys, kLanes<T>), kNarrowWidth<T> * kLanes<T>) {}

  void clear() const { panels_.clear(); }

  void fill_from(const Matrix& head) const {
    int64_t key = 0;
    for (; has_half_rows<T>(head) && key + kLanes<T> <= head.rows; key += kLanes<T>) {
      Vec<T> squares[kNarrowWidth<T>];  // two, side by side
      FUSEDOPS_UNROLL
      for (int row = 0; row < kNarrowWidth<T>; ++row) {
        squares[row] = interleave<kNarrowWidth<T>, 0>(load_half(head.at<T>(key + row)),
                                                      load_half(head.at<T>(key + row + kNarrowWidth<T>)));
      }
      transpose(squares);
      std::memcpy(panels_[key / kLanes<T>], squares, sizeof(squares));
    }
    for (; key < head.rows; key += kLanes<T>) {
      const Matrix part = head.row_range(key, std::min<int64_t>(kLanes<T>, head.rows - key)).transposed();
      copy_matrix(part, Matrix::of(panels_[key / kLanes<T>], part.rows, part.cols, kLanes<T>));
    }
  }

  // The panel of the vector of keys that starts at `key` is at data() + key * kNarrowWidth.
  const T* data() const { return panels_[0]; }

 private:
  const Buffer<T> panels_;
};

template <typename T, int Count>
FUSEDOPS_INLINE Bundle<Vec<T>, Count> load_channel(const T* head, int64_t key, int channel, Several<Count> count) {
  return generate<T>(count,
                     [&](int offset) { return load(head + (key + offset) * kNarrowWidth<T> + channel * kLanes<T>); });
}

// A row of a [queries, kNarrowWidth] block, ready to multiply panels.
template <typename T>
class NarrowRow {
 public:
  FUSEDOPS_INLINE explicit NarrowRow(const T* row) {
    FUSEDOPS_UNROLL
    for (int channel = 0; channel < kNarrowWidth<T>; ++channel) {
      channels_[channel] = broadcast(row[channel]);
    }
  }

  // The dot products of this row, and of another, with some vectors of keys. Side by side, they are enough independent
  // sums to keep both FMA units busy.
  template <int Count>
  FUSEDOPS_INLINE auto dot_beside(const T* head, const NarrowRow& other, const T* other_head, int64_t key,
                                  Several<Count> count) const {
    std::pair sums = {channels_[0] * load_channel(head, key, 0, count),
                      other.channels_[0] * load_channel(other_head, key, 0, count)};
    FUSEDOPS_UNROLL
    for (int channel = 1; channel < kNarrowWidth<T>; ++channel) {
      sums.first = fma(channels_[channel], load_channel(head, key, channel, count), sums.first);
      sums.second = fma(other.channels_[channel], load_channel(other_head, key, channel, count), sums.second);
    }
    return sums;
  }

 private:
  Vec<T> channels_[kNarrowWidth<T>];
};

// One row of weights @ head, with each channel's sum spread over lanes until the end.
template <typename T>
class NarrowSum {
 public:
  template <int Count>
  FUSEDOPS_INLINE void add(const Bundle<Vec<T>, Count>& weights, const T* head, int64_t key) {
    FUSEDOPS_UNROLL
    for (int index = 0; index < Count * kNarrowWidth<T>; ++index) {
      Vec<T>& sum = sums_[index % kNarrowWidth<T>];
      sum = fma(weights.parts[index / kNarrowWidth<T>], load(head + key * kNarrowWidth<T> + index * kLanes<T>), sum);
    }
  }

  FUSEDOPS_INLINE void add_to_row(T* row) const {
    const auto plus = [](Vec<T> a, Vec<T> b) { return a + b; };
    const Vec<T> total = load_half(row) + fold_lanes<kNarrowWidth<T>>(reduce_each<kNarrowWidth<T>>(sums_, plus), plus);
    std::memcpy(row, &total, sizeof(total) / 2);
  }

 private:
  Vec<T> sums_[kNarrowWidth<T>] = {};
};

}  // namespace fusedops::attention

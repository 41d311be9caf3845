// The products that make and consume blocks of scores.
//
// Where the CPU multiplies bfloat16 in pairs, both operands are rounded to it on the way in, as unfused code and tensor
// cores round them. The softmax and every sum stay in float.
#pragma once

#include "cpu/attention/tiles.h"

namespace fusedops::attention {

template <typename T>
bool uses_pairs(const Attention& attention) {
  return kCompilesPairs<T> && !is_narrow<T>(attention) && multiplies_pairs(attention.dtype);
}

// Makes a block of queries the left operand of a paired product. A Pair takes the room of one T.
template <typename T>
void fill_with_pairs(const Buffer<T>& buffer, const Matrix& source) {
  if constexpr (kCompilesPairs<T>) {
    pair_columns(source, reinterpret_cast<Pair*>(buffer[0]), buffer.stride);
  }
}

// left[rows, width] @ right[width, cols], as a value that a loop can keep in registers.
template <typename T>
struct ScoreProduct {
  int64_t width;
  LeftOperand<T> left;
  RightOperand<T> right;
  bool paired;
  T pair_scale;  // multiplies a product of pairs, whose operands could not carry it exactly

  template <int Vectors>
  FUSEDOPS_INLINE void form(int64_t row, int64_t col, Vec<T> (&tile)[kScoreRows][Vectors]) const {
    const T* const a = left.from_row(row).data;
    if constexpr (kCompilesPairs<T>) {
      if (paired) {
        return micro_kernel<kScoreRows, Vectors>(
            ceil_div(width, 2), {reinterpret_cast<const Pair*>(a), left.row_stride, 1},
            RightOperand<Pair>{reinterpret_cast<const Pair*>(right.data + col), right.depth_stride},
            [&](auto& sums) __attribute__((always_inline)) {
              for_each_in_tile(sums, [&](int i, int j, Vec<T> sum) { tile[i][j] = sum * pair_scale; });
            });
      }
    }
    micro_kernel<kScoreRows, Vectors>(width, {a, left.row_stride, 1},
                                      RightOperand<T>{right.data + col, right.depth_stride},
                                      [&](auto& sums) __attribute__((always_inline)) {
                                        for_each_in_tile(sums, [&](int i, int j, Vec<T> sum) { tile[i][j] = sum; });
                                      });
  }
};

// A head's keys or values, or their transpose, as the right operand of products.
template <typename T>
class Factor {
 public:
  Factor(int64_t depth, int64_t stride, bool paired)
      : paired(paired), buffer_(paired ? ceil_div(depth, 2) : depth, stride) {}

  void clear() const { buffer_.clear(); }

  void fill_from(const Matrix& source) const {
    if constexpr (kCompilesPairs<T>) {
      if (paired) {
        return pair_rows(source, reinterpret_cast<Pair*>(buffer_[0]), buffer_.stride, kPanelCols<T>);
      }
    }
    buffer_.fill_from(source);
  }

  // P is Pair if it is paired, and otherwise T.
  template <typename P>
  RightOperand<P> from_row(int64_t row) const {
    return {reinterpret_cast<const P*>(buffer_[row / kSteps<P>]), buffer_.stride};
  }

  // left @ this, from column `col` on. Both are paired, or neither.
  ScoreProduct<T> after(const Buffer<T>& left, int64_t width, int64_t col, T pair_scale = 1) const {
    return {width, {left[0], left.stride, 1}, {buffer_[0] + col, buffer_.stride}, paired, pair_scale};
  }

  const bool paired;

 private:
  const Buffer<T> buffer_;
};

// Covers a product with tiles, and calls epilogue(row, col, tile) for each. Rows are rounded up to kScoreRows and
// columns to a vector.
template <int Vectors = kTileVectors, typename T, typename Epilogue>
FUSEDOPS_INLINE void for_each_score_tile(int64_t rows, int64_t cols, const ScoreProduct<T> product, Epilogue epilogue,
                                         int64_t col = 0) {
  for (; cols - col > (Vectors - 1) * kLanes<T>; col += Vectors * kLanes<T>) {
    for (int64_t row = 0; row < rows; row += kScoreRows) {
      Vec<T> tile[kScoreRows][Vectors];
      product.form(row, col, tile);
      epilogue(row, col, tile);
    }
  }
  if constexpr (Vectors > 1) {
    for_each_score_tile<Vectors / 2>(rows, cols, product, epilogue, col);
  }
}

// sums[rows, C] += weights[rows, keys] @ head[keys, C]
template <typename T>
void add_weighted(int64_t rows, Range keys, Rows<const T> weights, const Factor<T>& head, const Buffer<T>& sums,
                  Lookahead& lookahead) {
  if constexpr (kCompilesPairs<T>) {
    if (head.paired) {
      constexpr int64_t kStride = kKeyBlock / 2 + kLanes<T>;
      alignas(kVectorBytes) Pair pairs[kQueryBlock * kStride];
      pair_columns(Matrix::of(weights.data, rows, keys.size(), weights.stride), pairs, kStride);
      return multiply_block<Pair>(rows, sums.stride, ceil_div(keys.size(), 2), {pairs, kStride, 1},
                                  head.template from_row<Pair>(keys.begin), sums[0], sums.stride, true, &lookahead);
    }
  }
  multiply_block<T>(rows, sums.stride, keys.size(), {weights.data, weights.stride, 1},
                    head.template from_row<T>(keys.begin), sums[0], sums.stride, true, &lookahead);
}

// sums[C, keys] (+)= left[queries, C]^T @ right[queries, keys], for whole vectors of keys.
template <typename T>
void sum_over_queries(const Matrix& left, const Matrix& right, bool paired, Rows<T> sums, bool accumulate,
                      Lookahead& lookahead) {
  if constexpr (kCompilesPairs<T>) {
    if (paired) {
      constexpr int64_t kStride = kKeyBlock + kLanes<T>;
      alignas(kVectorBytes) Pair right_pairs[kQueryBlock / 2 * kStride];
      const Scratch<Pair> left_pairs(kQueryBlock / 2 * left.row_stride);
      pair_rows(left, left_pairs.data(), left.row_stride, kPanelCols<T>);
      pair_rows(right, right_pairs, kStride, kPanelCols<T>);
      return multiply_block<Pair>(left.cols, right.cols, ceil_div(left.rows, 2),
                                  {left_pairs.data(), 1, left.row_stride}, {right_pairs, kStride}, sums.data,
                                  sums.stride, accumulate, &lookahead);
    }
  }
  multiply_block<T>(left.cols, right.cols, left.rows, {left.at<T>(0), 1, left.row_stride},
                    {right.at<T>(0), right.row_stride}, sums.data, sums.stride, accumulate, &lookahead);
}

}  // namespace fusedops::attention

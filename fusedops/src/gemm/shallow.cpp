// Products of very little depth, such as a weight's gradient from a row or two. Their time goes into writing the
// result, so it is written once, in the order of memory.
#include <algorithm>

#include <fusedops/detail/cpu/scratch.h>

#include "products.h"

namespace fusedops::cpu::detail {
namespace {

// Past this, the micro-kernel's reuse of b is worth more than the order of the stores.
constexpr int64_t kMaxShallowDepth = 3;
// A strip of the result stays in L1 for its epilogue.
constexpr int64_t kShallowStripBytes = 16 << 10;

// `left` holds the strip of a, transposed.
template <int Depth, typename T>
void multiply_strip(const Matrix left, const Matrix right, const Matrix sums, bool accumulate) {
  for (int64_t row = 0; row < sums.rows; ++row) {
    Vec<T> factors[Depth];
    for (int k = 0; k < Depth; ++k) {
      factors[k] = broadcast(*left.at<T>(k, row));
    }
    T* const target = sums.at<T>(row);
    for_each_vector<T>(sums.cols, [&](int64_t col, auto count) {
      Vec<T> sum = accumulate ? load(target + col, count) : Vec<T>{};
      for (int k = 0; k < Depth; ++k) {
        sum = fma(factors[k], load(right.at<T>(k) + col, count), sum);
      }
      store(target + col, sum, count);
    });
  }
}

}  // namespace

bool is_shallow(const Matrix& a) { return a.cols > 0 && a.cols <= kMaxShallowDepth; }

template <typename T>
void multiply_shallow(const Matrix& a, const Matrix& b, const Destination<T>& out) {
  static constexpr decltype(&multiply_strip<1, T>) kKernels[kMaxShallowDepth] = {
      multiply_strip<1, T>, multiply_strip<2, T>, multiply_strip<3, T>};
  const int64_t depth = a.cols;
  const int64_t stride = round_up(b.cols, kLanes<T>);
  const int64_t strip_rows = ceil_div(kShallowStripBytes, stride * sizeof(T));
  const Scratch<T> memory((depth + strip_rows) * stride + depth * a.rows);
  const Matrix right = Matrix::of(memory.data(), depth, b.cols, stride);
  const Matrix spare = Matrix::of(right.at<T>(depth), strip_rows, b.cols, stride);
  const Matrix left = Matrix::of(spare.at<T>(strip_rows), depth, a.rows, a.rows);
  copy_matrix(b, right);
  copy_matrix(a.transposed(), left);
  for (int64_t row = 0; row < a.rows; row += strip_rows) {
    const int64_t rows = std::min(strip_rows, a.rows - row);
    const Destination<T> strip = out.block(row, 0, rows, b.cols);
    const Matrix sums = out.holds_sums() ? strip.c : spare.row_range(0, rows);
    strip.begin(sums);
    kKernels[depth - 1](left.col_range(row, rows), right, sums, out.accumulate);
    strip.finish(sums);
  }
}

template void multiply_shallow(const Matrix&, const Matrix&, const Destination<float>&);
template void multiply_shallow(const Matrix&, const Matrix&, const Destination<double>&);

}  // namespace fusedops::cpu::detail

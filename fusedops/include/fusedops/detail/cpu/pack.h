// Copies between layouts and dtypes, on the calling thread.
#pragma once

#include <fusedops/detail/cpu/micro_kernel.h>
#include <fusedops/detail/cpu/scratch.h>
#include <fusedops/detail/shared/matrix.h>

namespace fusedops::cpu {

// target = source, for any strides; a transpose runs at vector speed. One of the two must be float32, unless their
// dtypes are equal.
FUSEDOPS_PART(pack) void copy_matrix(const Matrix& source, const Matrix& target);

// Leaves in `sums`, which has contiguous rows, what a matrix of `dtype` would hold of them.
FUSEDOPS_PART(pack) void round_in_place(const Matrix& sums, DType dtype);

// An optional row, such as a bias, as a contiguous array of T: in place if it is one already. Null if it is absent.
template <typename T>
class WideRow {
 public:
  explicit WideRow(const Matrix& row) : buffer_(in_place(row) ? 0 : row.cols), data_(row.at<T>(0)) {
    if (!in_place(row)) {
      copy_matrix(row, Matrix::of(buffer_.data(), 1, row.cols, row.cols));
      data_ = buffer_.data();
    }
  }

  const T* data() const { return data_; }

 private:
  static bool in_place(const Matrix& row) { return !row || (row.dtype == kDTypeOf<T> && row.col_stride == 1); }

  Scratch<T> buffer_;
  const T* data_;
};

// target += source
template <typename T>
void add_row(const T* source, T* target, int64_t size) {
  for_each_vector<T>(size, [&](int64_t col, auto count) {
    store(target + col, load(target + col, count) + load(source + col, count), count);
  });
}

// The elements that pack_right needs for a [depth, cols] matrix.
template <typename S>
int64_t packed_size(int64_t depth, int64_t cols) {
  return ceil_div(depth, kSteps<S>) * round_up(cols, kPanelCols<Acc<S>>);
}

// pack_right for contiguous rows, which it reads from end to end for the sake of the hardware prefetcher.
template <typename T>
FUSEDOPS_PART(pack)
void pack_whole_panels(const Matrix& b, T* buffer);

// Copies b, [depth, cols], into contiguous panels of S, with zeros up to a whole vector. Panel p starts at
// packed_size(depth, p * kPanelCols), so that threads can each pack a range of whole panels.
template <typename S>
RightOperand<S> pack_right(const Matrix& b, S* buffer) {
  constexpr int kCols = kPanelCols<Acc<S>>;
  const bool by_rows = b.col_stride == 1 && std::is_same_v<S, Acc<S>>;
  const int64_t whole = by_rows ? b.cols / kCols * kCols : 0;
  if (whole > 0) {
    pack_whole_panels(b.col_range(0, whole), reinterpret_cast<Acc<S>*>(buffer));
  }
  for (int64_t col = whole; col < b.cols; col += kCols) {
    const int64_t cols = b.cols - col < kCols ? b.cols - col : kCols;
    S* panel = buffer + col * b.rows;
    if (cols % kLanes<Acc<S>> != 0) {
      std::memset(static_cast<void*>(panel), 0, b.rows * kCols * sizeof(S));
    }
    copy_matrix(b.col_range(col, cols), Matrix::of(panel, b.rows, cols, kCols));
  }
  return {buffer, kCols, b.rows * kCols};
}

inline RightOperand<Pair> pack_right(const Matrix& b, Pair* buffer) {
  const int64_t panel_size = packed_size<Pair>(b.rows, 1);
  pair_rows(b, buffer, kPanelCols<float>, panel_size);
  return {buffer, kPanelCols<float>, panel_size};
}

}  // namespace fusedops::cpu

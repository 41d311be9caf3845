#include <fusedops/detail/cpu/pack.h>

#include <algorithm>
#include <utility>

namespace fusedops::cpu {
namespace {

// Both have contiguous rows.
template <typename From, typename To>
void copy_rows(Matrix source, Matrix target) {
  if (source.row_stride == source.cols && target.row_stride == source.cols) {
    source.cols *= std::exchange(source.rows, 1);
  }
  if constexpr (kCompilesPairs<From> && std::is_same_v<To, BFloat16>) {
    if (multiplies_pairs(target.dtype)) {
      return round_rows(source, target.at<To>(0), target.row_stride);
    }
  }
  if (source.cols < kLanes<Acc<To>>) {
    for (int64_t row = 0; row < source.rows; ++row) {
      store(target.at<To>(row), load(source.at<From>(row), int(source.cols)), int(source.cols));
    }
    return;
  }
  for (int64_t row = 0; row < source.rows; ++row) {
    const From* from = source.at<From>(row);
    To* to = target.at<To>(row);
    for_each_vector<Acc<To>>(source.cols,
                             [&](int64_t col, auto count) { store(to + col, load(from + col, count), count); });
  }
}

// Reads `cols` runs of `rows` elements, and writes `rows` runs of `cols`.
template <typename From, typename To, typename Rows, typename Cols>
FUSEDOPS_INLINE void transpose_square(const From* from, int64_t from_stride, To* to, int64_t to_stride, Rows rows,
                                      Cols cols) {
  using T = Acc<To>;
  Vec<T> square[kLanes<T>];
  FUSEDOPS_UNROLL
  for (int col = 0; col < kLanes<T>; ++col) {
    square[col] = col < cols ? load(from + col * from_stride, rows) : Vec<T>{};
  }
  transpose(square);
  FUSEDOPS_UNROLL
  for (int row = 0; row < kLanes<T>; ++row) {
    if (row < rows) {
      store(to + row * to_stride, square[row], cols);
    }
  }
}

// The same for half a square, as a narrow attention head has: kLanes runs of at most kLanes / 2 elements.
template <typename From, typename To>
FUSEDOPS_INLINE void transpose_short_runs(const From* from, int64_t from_stride, To* to, int64_t to_stride, int rows) {
  constexpr int kHalf = kLanes<Acc<To>> / 2;
  Vec<Acc<To>> squares[kHalf];
  FUSEDOPS_UNROLL
  for (int col = 0; col < kHalf; ++col) {
    squares[col] =
        interleave<kHalf, 0>(load(from + col * from_stride, rows), load(from + (col + kHalf) * from_stride, rows));
  }
  transpose(squares);
  FUSEDOPS_UNROLL
  for (int row = 0; row < kHalf; ++row) {
    if (row < rows) {
      store(to + row * to_stride, squares[row]);
    }
  }
}

// The source has contiguous columns, and the target contiguous rows.
template <typename From, typename To>
void copy_transposing(const Matrix source, const Matrix target) {
  using T = Acc<To>;
  for (int64_t col = 0; col < source.cols; col += kLanes<T>) {
    const int cols = int(std::min<int64_t>(kLanes<T>, source.cols - col));
    for (int64_t row = 0; row < source.rows; row += kLanes<T>) {
      const int rows = int(std::min<int64_t>(kLanes<T>, source.rows - row));
      const From* from = source.at<From>(row, col);
      To* to = target.at<To>(row, col);
      if (rows == kLanes<T> && cols == kLanes<T>) {
        transpose_square(from, source.col_stride, to, target.row_stride, Whole<T>{}, Whole<T>{});
      } else if (rows <= kLanes<T> / 2 && cols == kLanes<T>) {
        transpose_short_runs(from, source.col_stride, to, target.row_stride, rows);
      } else {
        transpose_square(from, source.col_stride, to, target.row_stride, rows, cols);
      }
    }
  }
}

template <typename From, typename To>
void copy_as(const Matrix& source, const Matrix& target) {
  if (target.col_stride == 1 && source.col_stride == 1) {
    copy_rows<From, To>(source, target);
  } else if (target.col_stride == 1 && source.row_stride == 1) {
    copy_transposing<From, To>(source, target);
  } else {
    for (int64_t row = 0; row < source.rows; ++row) {
      for (int64_t col = 0; col < source.cols; ++col) {
        store_scalar(target.at<To>(row, col), load_scalar(source.at<From>(row, col)));
      }
    }
  }
}

template <typename S>
void round_rows_in_place(const Matrix sums) {
  for (int64_t row = 0; row < sums.rows; ++row) {
    float* const values = sums.at<float>(row);
    for_each_vector<float>(sums.cols, [&](int64_t col, auto count) {
      store(values + col, rounded_to<S>(load(values + col, count)), count);
    });
  }
}

}  // namespace

template <typename T>
void pack_whole_panels(const Matrix& b, T* buffer) {
  constexpr int64_t kRowsAhead = 4;
  dispatch_storage<T>(b.dtype, [b, buffer](auto stored) {
    using S = decltype(stored);
    for (int64_t row = 0; row < b.rows; ++row) {
      const S* const source = b.at<S>(row);
      const S* const ahead = b.at<S>(std::min(row + kRowsAhead, b.rows - 1));
      for (int64_t col = 0; col < b.cols; col += kPanelCols<T>) {
        T* const target = buffer + col * b.rows + row * kPanelCols<T>;
        FUSEDOPS_UNROLL
        for (int lane = 0; lane < kPanelCols<T>; lane += kLanes<T>) {
          __builtin_prefetch(ahead + col + lane, 0, 2);
          store(target + lane, load(source + col + lane));
        }
      }
    }
  });
}

template void pack_whole_panels(const Matrix&, float*);
template void pack_whole_panels(const Matrix&, double*);

void copy_matrix(const Matrix& source, const Matrix& target) {
  if (source.rows == 0 || source.cols == 0) {
    return;  // its data may be null
  }
  if (target.col_stride != 1 && target.row_stride == 1) {
    return copy_matrix(source.transposed(), target.transposed());
  }
  dispatch_dtype(source.dtype, [&](auto from) {
    using From = decltype(from);
    if constexpr (std::is_same_v<From, float>) {
      dispatch_storage<float>(target.dtype, [&](auto to) { copy_as<float, decltype(to)>(source, target); });
    } else if (target.dtype == source.dtype) {
      copy_as<From, From>(source, target);
    } else {
      copy_as<From, Acc<From>>(source, target);
    }
  });
}

void round_in_place(const Matrix& sums, DType dtype) {
  if (dtype != sums.dtype) {
    dtype == DType::kBFloat16 ? round_rows_in_place<BFloat16>(sums) : round_rows_in_place<Float16>(sums);
  }
}

}  // namespace fusedops::cpu

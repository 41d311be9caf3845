// Products of a few rows, whose time goes into reading b: it is read once, in place and in the order of memory.
#include <algorithm>
#include <array>

#include <fusedops/detail/cpu/scratch.h>

#include "products.h"

namespace fusedops::cpu::detail {
namespace {

// Up to here, reading in place beats packing: for a b with contiguous columns, and for one with contiguous rows.
constexpr int64_t kMaxDotRows = 32;
constexpr int64_t kMaxSweepRows = 24;
// A sweep cannot multiply pairs, and so falls behind sooner where packing would make them.
constexpr int64_t kMaxUnpairedRows = kTileRows;

// A tile of dot products, each a vector of partial sums. With a vector of each row of a and one of b, it takes
// 24 + 6 + 1 of 32 registers, or 12 + 3 + 1 of 16.
constexpr int kDotRows = kVectorRegisters == 32 ? 6 : 3;
constexpr int kDotCols = 4;

// Rows of a row-major b that are read side by side: few enough for the hardware prefetcher to follow.
constexpr int64_t kSweepDepth = 16;

// Writes the sum of the lanes of each of the kDotCols vectors.
template <typename T>
FUSEDOPS_INLINE void store_totals(const Vec<T> (&sums)[kDotCols], T* totals) {
  const auto add = [](Vec<T> a, Vec<T> b) { return a + b; };
  const Vec<T> low = interleave<1, 0>(sums[0], sums[1]) + interleave<1, 1>(sums[0], sums[1]);
  const Vec<T> high = interleave<1, 0>(sums[2], sums[3]) + interleave<1, 1>(sums[2], sums[3]);
  if constexpr (kLanes<T> == 2) {
    store(totals, low);
    store(totals + 2, high);
  } else {
    const Vec<T> all = fold_lanes<kDotCols>(interleave<2, 0>(low, high) + interleave<2, 1>(low, high), add);
    std::memcpy(totals, &all, kDotCols * sizeof(T));
  }
}

// What a tile fetches of the columns that come next: from `offset` elements past its own, `step` for each vector of
// depth. The tiles of a column take one stretch each, which keeps memory busy throughout.
struct Ahead {
  int64_t offset;
  int64_t step;
};

// A is the type of the sums, or BFloat16 to multiply pairs.
template <int Rows, typename A, typename S>
void dot_tile(int64_t depth, const A* a, int64_t a_stride, const S* const* columns, Ahead ahead, Acc<A>* c,
              int64_t c_stride) {
  const auto read = [](const auto* source, auto count) __attribute__((always_inline)) {
    if constexpr (std::is_same_v<A, BFloat16>) {
      return load_along(source, count);
    } else {
      return load(source, count);
    }
  };
  Vec<Acc<A>> sums[Rows][kDotCols] = {};
  for_each_vector<A>(depth, [&](int64_t k, auto count) __attribute__((always_inline)) {
    decltype(read(a, count)) a_vectors[Rows];
    FUSEDOPS_UNROLL
    for (int row = 0; row < Rows; ++row) {
      a_vectors[row] = read(a + row * a_stride + k, count);
    }
    FUSEDOPS_UNROLL
    for (int col = 0; col < kDotCols; ++col) {
      const auto b_vector = read(columns[col] + k, count);
      __builtin_prefetch(columns[col] + ahead.offset, 0, 2);
      FUSEDOPS_UNROLL
      for (int row = 0; row < Rows; ++row) {
        sums[row][col] = fma(a_vectors[row], b_vector, sums[row][col]);
      }
    }
    ahead.offset += ahead.step;
  });
  FUSEDOPS_UNROLL
  for (int row = 0; row < Rows; ++row) {
    store_totals(sums[row], c + row * c_stride);
  }
}

template <typename A, typename S, int... Index>
constexpr auto dot_kernels(std::integer_sequence<int, Index...>) {
  return std::array{&dot_tile<Index + 1, A, S>...};
}

// For a b with contiguous columns, as nn.Linear's weights have. The rows of `sums` are padded to kDotCols.
template <typename A, typename S>
void multiply_by_dots(const Matrix& a, const Matrix& b, const Matrix& sums) {
  static constexpr auto kKernels = dot_kernels<A, S>(std::make_integer_sequence<int, kDotRows>{});
  const int64_t tiles = ceil_div(a.rows, kDotRows);
  const int64_t tile_rows = ceil_div(a.rows, tiles);
  const int64_t stretch = ceil_div(a.cols, tiles);
  for (int64_t col = 0; col < b.cols; col += kDotCols) {
    const S* columns[kDotCols];
    for (int index = 0; index < kDotCols; ++index) {
      columns[index] = b.at<S>(0, std::min(col + index, b.cols - 1));
    }
    Ahead ahead = {kDotCols * b.col_stride, ceil_div(kLanes<A>, tiles)};
    for (int64_t row = 0; row < a.rows; row += tile_rows, ahead.offset += stretch) {
      kKernels[std::min(tile_rows, a.rows - row) - 1](a.cols, a.at<A>(row), a.row_stride, columns, ahead,
                                                      sums.at<Acc<A>>(row, col), sums.row_stride);
    }
  }
}

// For a b with contiguous rows. Columns past the last whole vector are packed, so that no load crosses b's end.
template <typename T, typename S>
void multiply_by_sweeps(const Matrix& a, const Matrix& b, const Matrix& sums) {
  const int64_t whole = b.cols / kLanes<T> * kLanes<T>;
  const Scratch<T> tail(packed_size<T>(kSweepDepth, b.cols - whole));
  for (int64_t k = 0; k < a.cols; k += kSweepDepth) {
    const int64_t depth = std::min(kSweepDepth, a.cols - k);
    const LeftOperand<T> left = {a.at<T>(0, k), a.row_stride, 1};
    multiply_block<S>(a.rows, whole, depth, left, {b.at<S>(k), b.row_stride}, sums.at<T>(0), sums.row_stride, k > 0);
    const RightOperand<T> rest = pack_right(b.block(k, whole, depth, b.cols - whole), tail.data());
    multiply_block(a.rows, b.cols - whole, depth, left, rest, sums.at<T>(0, whole), sums.row_stride, k > 0);
  }
}

}  // namespace

bool has_few_rows(const Matrix& a, const Matrix& b) {
  const int64_t most_swept = multiplies_pairs(a, b) ? kMaxUnpairedRows : kMaxSweepRows;
  return a.cols > 0 && (b.col_stride == 1 ? a.rows <= most_swept : b.row_stride == 1 && a.rows <= kMaxDotRows);
}

template <typename T>
void multiply_few_rows(const Matrix& a, const Matrix& b, const Destination<T>& out) {
  // The extra vector keeps rows whose length is a power of two out of each other's cache sets.
  const int64_t a_stride = round_up(a.cols, kLanes<T>) + kLanes<T>;
  const int64_t sum_stride = round_up(b.cols, kLanes<float>) + kLanes<T>;
  const Scratch<T> memory(a.rows * (a_stride + sum_stride));
  const Matrix left = Matrix::of(memory.data(), a.rows, a.cols, a_stride);
  const Matrix sums = Matrix::of(left.at<T>(a.rows), a.rows, b.cols, sum_stride);
  if constexpr (kCompilesPairs<T>) {
    if (b.col_stride != 1 && multiplies_pairs(a, b)) {
      pair_columns(a, left.at<Pair>(0), a_stride);
      multiply_by_dots<BFloat16, BFloat16>(Matrix::of(left.at<BFloat16>(0), a.rows, a.cols, 2 * a_stride), b, sums);
      return out.add_and_finish(sums);
    }
  }
  copy_matrix(a, left);
  dispatch_storage<T>(b.dtype, [&](auto stored) {
    using S = decltype(stored);
    (b.col_stride == 1 ? multiply_by_sweeps<T, S> : multiply_by_dots<T, S>)(left, b, sums);
  });
  out.add_and_finish(sums);
}

template void multiply_few_rows(const Matrix&, const Matrix&, const Destination<float>&);
template void multiply_few_rows(const Matrix&, const Matrix&, const Destination<double>&);

}  // namespace fusedops::cpu::detail

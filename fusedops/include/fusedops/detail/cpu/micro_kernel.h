// The register-blocked matrix product under every CPU kernel.
//
// One tile is sum over k of a(row, k) * b(k, column), for Rows rows and Vectors vectors of columns, accumulated in
// registers in T (float or double). A is read an element at a time, so it may have any strides: to multiply by a
// transpose, or by a matrix with few columns, make it the A. B is read a vector at a time. Both may hold Pairs, and the
// depth then counts those.
#pragma once

#include <fusedops/detail/cpu/lookahead.h>
#include <fusedops/detail/cpu/pairs.h>

namespace fusedops::cpu {

// The largest tile. Its accumulators, one row of B and one element of A fill the registers: 24 + 4 + 1 of 32, or
// 12 + 2 + 1 of 16. Arm multiplies by a register's lane and holds a whole column of A, which leaves room for 5 rows.
#ifdef __aarch64__
inline constexpr int kTileRows = 5;
#else
inline constexpr int kTileRows = 6;
#endif
inline constexpr int kTileVectors = kVectorRegisters / 8;

// The columns of the largest tile.
template <typename T>
static constexpr int kPanelCols = kTileVectors * kLanes<T>;

// Element (row, k) is data[row * row_stride + k * depth_stride].
template <typename T>
struct LeftOperand {
  const T* data;
  int64_t row_stride;
  int64_t depth_stride;

  LeftOperand from_row(int64_t row) const { return {data + row * row_stride, row_stride, depth_stride}; }
};

// Columns are contiguous within a panel of kPanelCols, and rows must be readable up to a whole vector. The default
// panel stride describes a plain row-major matrix. S may be a half type, which is widened as it is loaded.
template <typename S>
struct RightOperand {
  const S* data;
  int64_t depth_stride;
  int64_t panel_stride = kPanelCols<Acc<S>>;

  RightOperand from_col(int64_t col) const {
    constexpr int kCols = kPanelCols<Acc<S>>;
    return {data + col / kCols * panel_stride + col % kCols, depth_stride, panel_stride};
  }
};

// The element of the left operand that goes with a right one of S.
template <typename S>
using LeftOf = std::conditional_t<std::is_same_v<S, Pair>, Pair, Acc<S>>;

// Computes one tile, within one panel of a packed B, and calls epilogue(tile) with a Vec<T>[Rows][Vectors].
// All but the smallest tiles also fetch a line of `lookahead` for every two steps of the depth.
template <int Rows, int Vectors, typename S, typename Epilogue>
FUSEDOPS_INLINE void micro_kernel(int64_t depth, LeftOperand<LeftOf<S>> a, RightOperand<S> b, Epilogue&& epilogue,
                                  Lookahead* lookahead = nullptr) {
  using T = Acc<S>;
  // Two FMA units of latency 4 need 8 independent sums, so a small tile keeps several over interleaved k.
  constexpr int kChains = Rows * Vectors <= 2 ? 4 : Rows * Vectors <= 4 ? 2 : 1;
  Vec<T> sums[kChains][Rows][Vectors] = {};
  const LeftOf<S>* a_column = a.data;
  const S* b_row = b.data;
  const auto step = [&](Vec<T>(&tile)[Rows][Vectors]) __attribute__((always_inline)) {
    decltype(load(b_row)) b_vectors[Vectors];
    FUSEDOPS_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      b_vectors[vector] = load(b_row + vector * kLanes<T>);
    }
    FUSEDOPS_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const auto a_element = broadcast(a_column[row * a.row_stride]);
      FUSEDOPS_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        tile[row][vector] = fma(a_element, b_vectors[vector], tile[row][vector]);
      }
    }
    a_column += a.depth_stride;
    b_row += b.depth_stride;
  };
  if constexpr (kChains > 1) {
    for (; depth >= kChains; depth -= kChains) {
      FUSEDOPS_UNROLL
      for (int chain = 0; chain < kChains; ++chain) {
        step(sums[chain]);
      }
    }
    FUSEDOPS_UNROLL
    for (int index = 0; index < (kChains - 1) * Rows * Vectors; ++index) {
      const int row = index / Vectors % Rows;
      sums[0][row][index % Vectors] += sums[1 + index / (Rows * Vectors)][row][index % Vectors];
    }
  }
  if (kChains == 1 && lookahead) {
    const auto [lines, count] = lookahead->take(depth / 2);
    depth -= 2 * count;
    for (int64_t index = 0; index < count; ++index) {
      Lookahead::fetch(lines[index]);
      step(sums[0]);
      step(sums[0]);
    }
  }
  for (; depth > 0; --depth) {
    step(sums[0]);
  }
  epilogue(sums[0]);
}

// Calls body(row, vector, tile[row][vector]) for a whole tile, unrolled: the usual inside of an epilogue.
template <typename V, int Rows, int Vectors, typename Body>
FUSEDOPS_INLINE void for_each_in_tile(V (&tile)[Rows][Vectors], Body&& body) {
  FUSEDOPS_UNROLL
  for (int row = 0; row < Rows; ++row) {
    FUSEDOPS_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) {
      body(row, vector, tile[row][vector]);
    }
  }
}

// c = a @ b, or c += a @ b, for operands that fit in cache: [rows, depth] by [depth, cols], of any sizes, on the
// calling thread. Nothing past `cols` is written. Compiled once, for every S.
template <typename S>
FUSEDOPS_PART(micro_kernel)
void multiply_block(int64_t rows, int64_t cols, int64_t depth, const LeftOperand<LeftOf<S>>& a,
                    const RightOperand<S>& b, Acc<S>* c, int64_t c_stride, bool accumulate,
                    Lookahead* lookahead = nullptr);

}  // namespace fusedops::cpu

// The micro-kernel at every tile size, with the epilogue that stores or accumulates.
#include <fusedops/detail/cpu/micro_kernel.h>

#include <algorithm>
#include <array>

namespace fusedops::cpu {
namespace {

template <typename S>
struct Tile {
  int64_t depth;
  LeftOperand<LeftOf<S>> a;
  RightOperand<S> b;
  Acc<S>* c;
  int64_t c_stride;
  int last_lanes;  // how much of the last vector of each row exists
  bool accumulate;
  Lookahead* lookahead;
};

template <int Rows, int Vectors, typename S>
void multiply_tile(const Tile<S>& args) {
  using T = Acc<S>;
  micro_kernel<Rows, Vectors>(
      args.depth, args.a, args.b,
      [&](auto& tile) __attribute__((always_inline)) {
        T* const c = args.c;
        const int64_t c_stride = args.c_stride;
        const int last_lanes = args.last_lanes;
        if (args.accumulate) {
          for_each_in_tile(tile, [&](int row, int vector, Vec<T>& sum) __attribute__((always_inline)) {
            const T* source = c + row * c_stride + vector * kLanes<T>;
            sum += vector + 1 < Vectors || last_lanes == kLanes<T> ? load(source) : load(source, last_lanes);
          });
        }
        for_each_in_tile(tile, [&](int row, int vector, Vec<T> sum) __attribute__((always_inline)) {
          T* target = c + row * c_stride + vector * kLanes<T>;
          if (vector + 1 < Vectors || last_lanes == kLanes<T>) {
            store(target, sum);
          } else {
            store(target, sum, last_lanes);
          }
        });
      },
      args.lookahead);
}

// Entry (rows - 1) * kTileVectors + (vectors - 1).
template <typename S, int... Index>
constexpr auto tile_kernels(std::integer_sequence<int, Index...>) {
  return std::array{&multiply_tile<Index / kTileVectors + 1, Index % kTileVectors + 1, S>...};
}

}  // namespace

template <typename S>
void multiply_block(int64_t rows, int64_t cols, int64_t depth, const LeftOperand<LeftOf<S>>& a,
                    const RightOperand<S>& b, Acc<S>* c, int64_t c_stride, bool accumulate, Lookahead* lookahead) {
  using T = Acc<S>;
  static constexpr auto kKernels = tile_kernels<S>(std::make_integer_sequence<int, kTileRows * kTileVectors>{});
  for (int64_t col = 0; col < cols; col += kPanelCols<T>) {
    const int tile_cols = int(std::min<int64_t>(kPanelCols<T>, cols - col));
    const int vectors = int(ceil_div(tile_cols, kLanes<T>));
    Tile<S> tile = {depth,      a,        b.from_col(col), c + col, c_stride, tile_cols - (vectors - 1) * kLanes<T>,
                    accumulate, lookahead};
    for (int64_t row = 0; row < rows;) {
      // The last two tiles share their rows evenly: 8 rows run faster as 4 + 4 than as 6 + 2.
      const int64_t left = rows - row;
      const int64_t tile_rows = left <= kTileRows ? left : left < 2 * kTileRows ? (left + 1) / 2 : kTileRows;
      tile.a = a.from_row(row);
      tile.c = c + row * c_stride + col;
      kKernels[(tile_rows - 1) * kTileVectors + vectors - 1](tile);
      row += tile_rows;
    }
  }
}

#define FUSEDOPS_INSTANTIATE(S)                                                                                     \
  template void multiply_block<S>(int64_t, int64_t, int64_t, const LeftOperand<LeftOf<S>>&, const RightOperand<S>&, \
                                  Acc<S>*, int64_t, bool, Lookahead*)
FUSEDOPS_INSTANTIATE(double);
FUSEDOPS_INSTANTIATE(float);
FUSEDOPS_INSTANTIATE(BFloat16);
FUSEDOPS_INSTANTIATE(Float16);
#ifdef FUSEDOPS_BACKEND_AVX512
FUSEDOPS_INSTANTIATE(Pair);
#endif

}  // namespace fusedops::cpu

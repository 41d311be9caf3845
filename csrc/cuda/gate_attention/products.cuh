// One warp's products: on tensor cores for the half types, and with plain fused multiply-adds for float and double.
// Both leave their results in the tensor cores' layout, so the kernels are written once.
//
// Every dot product over channels takes them in order. So it has the same bits in every kernel, whichever operand is on
// the left and however the head is sliced.
#pragma once

#include <fusedops/detail/cuda/mma.cuh>

#include "cuda/gate_attention/tiles.cuh"

namespace fusedops::gate_attention {

constexpr int kStripRows = 16;

// The gate's sigmoid. The quick one's error is lost in a half type's rounding, but would show in float32's gradients.
template <class T>
__device__ __forceinline__ Acc<T> gate_opening(Acc<T> gate) {
  if constexpr (std::is_same_v<T, float>) {
    return 1.0f / (1.0f + expf(-gate));
  } else {
    return sigmoid(gate);
  }
}

// Calls body(0) .. body(Count - 1), unrolled.
template <int Count, class Body>
__device__ __forceinline__ void unrolled(Body body) {
#pragma unroll
  for (int index = 0; index < Count; ++index) {
    body(index);
  }
}

// A warp's [16 * Strips, Cols] of sums. A lane holds kPlaces columns, in pairs of neighbours, of each of kLines rows.
template <class A, int Strips, int Cols>
struct Fragment {
  static constexpr int kLines = 2 * Strips;
  static constexpr int kPlaces = Cols / 4;

  A values[Strips][Cols / 8][4] = {};

  static __device__ __forceinline__ int row_of(int line) { return 8 * line + accumulator_row(0); }
  static __device__ __forceinline__ int col_of(int place) { return place / 2 * 8 + accumulator_column(place); }

  __device__ __forceinline__ A& operator()(int line, int place) {
    return values[line / 2][place / 2][line % 2 * 2 + place % 2];
  }

  // Calls body(line, place, value).
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) {
    unrolled<kPlaces>([&](int place) { unrolled<kLines>([&](int line) { body(line, place, (*this)(line, place)); }); });
  }

  // Calls body(row, col, first, second).
  template <class Body>
  __device__ __forceinline__ void for_each_pair(Body body) {
    for_each([&](int line, int place, A& first) {
      if (place % 2 == 0) {
        body(row_of(line), col_of(place), first, (*this)(line, place + 1));
      }
    });
  }

  template <class T>
  __device__ __forceinline__ void store_to(T* corner, int stride) {
    for_each_pair([&](int row, int col, A first, A second) { store(corner + row * stride + col, {first, second}); });
  }
};

// A warp's rows of a tile, as the left operand of add_row_products. `Held` ones are read into registers once.
template <class T, int Strips, int Width, bool Held = sizeof(T) == 2 && Strips * Width <= 64>
class LeftRows {
 public:
  __device__ __forceinline__ explicit LeftRows(const T* rows) : rows_(rows) {
    if constexpr (Held) {
      unrolled<Strips>([&](int strip) {
        unrolled<Width / 16>([&](int step) { load_a_mk(held_[strip][step], corner(strip, step), kStride<T, Width>); });
      });
    }
  }

  // The tensor cores' operand for channels 16 * step and on.
  __device__ __forceinline__ void operand(uint32_t (&a)[4], int strip, int step) const {
    if constexpr (Held) {
      unrolled<4>([&](int index) { a[index] = held_[strip][step][index]; });
    } else {
      load_a_mk(a, corner(strip, step), kStride<T, Width>);
    }
  }

  __device__ __forceinline__ const T* operator[](int row) const { return rows_ + row * kStride<T, Width>; }

 private:
  __device__ __forceinline__ const T* corner(int strip, int step) const {
    return (*this)[kStripRows * strip] + 16 * step;
  }

  const T* rows_;
  uint32_t held_[Held ? Strips : 1][Held ? Width / 16 : 1][4];
};

namespace detail {

// sums += a @ b for 16 of the depth, where load_b(left, right, col) gives 16 columns of b.
template <class T, int Strips, int Cols, class LoadB>
__device__ __forceinline__ void add_step(Fragment<float, Strips, Cols>& sums, const uint32_t (&a)[Strips][4],
                                         LoadB load_b) {
  unrolled<Cols / 16>([&](int pair) {
    uint32_t b[2][2];
    load_b(b[0], b[1], 16 * pair);
    unrolled<Strips>([&](int strip) {
      mma<T>(sums.values[strip][2 * pair], a[strip], b[0]);
      mma<T>(sums.values[strip][2 * pair + 1], a[strip], b[1]);
    });
  });
}

// The same with 16 rows of a tile as b.
template <class T, int Strips, int Cols>
__device__ __forceinline__ void add_rows_step(Fragment<float, Strips, Cols>& sums, const uint32_t (&a)[Strips][4],
                                              const T* rows, int stride) {
  add_step<T>(sums, a, [&](auto& left, auto& right, int col) { load_b_kn(left, right, rows + col, stride); });
}

// sums += left @ right^T for one vector of channels, where left(row) and right(row) load it.
template <class T, int Strips, int Cols, class Left, class Right>
__device__ __forceinline__ void add_dots(Fragment<T, Strips, Cols>& sums, Left left, Right right) {
  Packet<T, kVectorWidth<T>> a[2 * Strips];
  unrolled<2 * Strips>([&](int line) { a[line] = left(sums.row_of(line)); });
  unrolled<Cols / 4>([&](int place) {
    const auto b = right(sums.col_of(place));
    unrolled<kVectorWidth<T>>([&](int k) {
      unrolled<2 * Strips>([&](int line) { sums(line, place) = fma(a[line][k], b[k], sums(line, place)); });
    });
  });
}

// sums += the outer product of left(line) and a row of a tile.
template <class T, int Strips, int Cols, class Left>
__device__ __forceinline__ void add_outer(Fragment<T, Strips, Cols>& sums, Left left, const T* row) {
  unrolled<Cols / 8>([&](int group) {
    const auto b = load_packet<2>(row + sums.col_of(2 * group));
    unrolled<4 * Strips>([&](int index) {
      T& sum = sums(index / 2, 2 * group + index % 2);
      sum = fma(left(index / 2), b[index % 2], sum);
    });
  });
}

}  // namespace detail

// sums += left @ right^T, with `right` the first of Cols rows of a tile. Channels from `depth` on hold zeros.
template <class T, int Strips, int Cols, int Width, bool Held>
__device__ __forceinline__ void add_row_products(Fragment<Acc<T>, Strips, Cols>& sums,
                                                 const LeftRows<T, Strips, Width, Held>& left, const T* right,
                                                 int depth) {
  constexpr int kRowStride = kStride<T, Width>;
  if constexpr (sizeof(T) == 2) {
    unrolled<Width / 16>([&](int step) {
      uint32_t a[Strips][4];
      unrolled<Strips>([&](int strip) { left.operand(a[strip], strip, step); });
      detail::add_step<T>(sums, a, [&](auto& first, auto& second, int col) {
        load_b_nk(first, second, right + col * kRowStride + 16 * step, kRowStride);
      });
    });
  } else {
    constexpr int kStep = kVectorWidth<T>;
    const int end = min(depth, Width);
#pragma unroll 2
    for (int k = 0; k < end; k += kStep) {
      detail::add_dots(
          sums, [&](int row) { return load_packet<kStep>(left[row] + k); },
          [&](int row) { return load_packet<kStep>(right + row * kRowStride + k); });
    }
  }
}

// The same from global memory, for heads that are wider than a tile.
template <class T, int Strips, int Cols>
__device__ __forceinline__ void add_row_products(Fragment<Acc<T>, Strips, Cols>& sums, const HeadView<T>& left,
                                                 const HeadView<T>& right) {
  constexpr int kStep = sizeof(T) == 2 ? 16 : kVectorWidth<T>;
#pragma unroll 1
  for (int k = 0; k < left.cols; k += kStep) {
    const HeadView<T> lefts = left.from(0, k);
    const HeadView<T> rights = right.from(0, k);
    if constexpr (sizeof(T) == 2) {
      const auto word = [](const HeadView<T>& view, int down, int across) {
        const int row = down + accumulator_row(0);
        const int col = across + accumulator_column(0);
        return load_packet<2>(view.at(row, col), view.count_at(row, col)).words[0];
      };
      uint32_t a[Strips][4];
      unrolled<4 * Strips>([&](int i) { a[i / 4][i % 4] = word(lefts, i / 4 * 16 + i % 2 * 8, i % 4 / 2 * 8); });
      detail::add_step<T>(sums, a, [&](auto& first, auto& second, int col) {
        unrolled<2>([&](int half) {
          first[half] = word(rights, col, 8 * half);
          second[half] = word(rights, col + 8, 8 * half);
        });
      });
    } else {
      detail::add_dots(
          sums, [&](int row) { return load_packet<kStep>(lefts.at(row, 0), lefts.count_at(row, 0)); },
          [&](int row) { return load_packet<kStep>(rights.at(row, 0), rights.count_at(row, 0)); });
    }
  }
}

// sums += weights @ right, with the weights rounded to T and `right` the first of Depth rows of a tile. float and
// double pass the weights through `spare`, the warp's own corner of a tile.
template <class T, int Strips, int Width, int Depth>
__device__ __forceinline__ void add_weighted(Fragment<Acc<T>, Strips, Width>& sums,
                                             Fragment<Acc<T>, Strips, Depth>& weights, const T* right, T* spare,
                                             int spare_stride) {
  constexpr int kRowStride = kStride<T, Width>;
  if constexpr (sizeof(T) == 2) {
    unrolled<Depth / 16>([&](int step) {
      uint32_t a[Strips][4];
      unrolled<Strips>([&](int strip) {
        accumulators_to_a<T>(a[strip], weights.values[strip][2 * step], weights.values[strip][2 * step + 1]);
      });
      detail::add_rows_step(sums, a, right + 16 * step * kRowStride, kRowStride);
    });
  } else {
    constexpr int kStep = kVectorWidth<T>;
    weights.store_to(spare, spare_stride);
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < Depth; first += kStep) {
      Packet<T, kStep> a[2 * Strips];
      unrolled<2 * Strips>(
          [&](int line) { a[line] = load_packet<kStep>(spare + sums.row_of(line) * spare_stride + first); });
      unrolled<kStep>([&](int k) {
        detail::add_outer(sums, [&](int line) { return a[line][k]; }, right + (first + k) * kRowStride);
      });
    }
    __syncwarp();
  }
}

// sums += left[:, first_row ..]^T @ right[:, first_col ..]
template <class T, int Cols, int Depth, int Rows, int Width>
__device__ __forceinline__ void add_transposed(Fragment<Acc<T>, 1, Cols>& sums, Tile<T, Depth, Rows>& left,
                                               int first_row, Tile<T, Depth, Width>& right, int first_col) {
  if constexpr (sizeof(T) == 2) {
    unrolled<Depth / 16>([&](int step) {
      uint32_t a[1][4];
      load_a_km(a[0], left[16 * step] + first_row, kStride<T, Rows>);
      detail::add_rows_step(sums, a, right[16 * step] + first_col, kStride<T, Width>);
    });
  } else {
#pragma unroll 4
    for (int k = 0; k < Depth; ++k) {
      detail::add_outer(sums, [&](int line) { return left[k][first_row + sums.row_of(line)]; }, right[k] + first_col);
    }
  }
}

// Rounds a warp's sums into its own `rows` of a tile, and calls body(turn, row, col, packet) for each of the lane's
// vectors of them. Straight from the fragment, each store would fill only part of a sector.
template <class T, int Strips, int Width, class Body>
__device__ __forceinline__ void for_each_vector(Fragment<Acc<T>, Strips, Width>& sums, T* rows, Body body) {
  __syncwarp();
  sums.store_to(rows, kStride<T, Width>);
  __syncwarp();
  Vectors<T, kStripRows * Strips, Width, kWarpSize>::for_each(lane_index(), [&](int turn, int row, int col) {
    body(turn, row, col, load_packet<kVectorWidth<T>>(rows + row * kStride<T, Width> + col));
  });
}

}  // namespace fusedops::gate_attention

// One warp's products of tiles in shared memory: on tensor cores for the half types, and with plain fused multiply-adds
// for float and double. Both leave their results in the tensor cores' layout, so the kernels are written once.
#pragma once

#include "cuda/common/access.cuh"
#include "cuda/common/mma.cuh"

namespace fusedops::gate_attention {

using namespace cuda;

constexpr int kWarpRows = 16;

// A row-major array in shared memory. An extra 16 bytes in each row spread a column over the banks.
template <class T, int Rows, int Cols, int Padding = kVectorWidth<T>>
struct alignas(kVectorBytes) Tile {
  static constexpr int kStride = Cols + Padding;
  T values[Rows][kStride];

  __device__ __forceinline__ T* operator[](int row) { return values[row]; }
};

// A warp's [16, Cols] of sums. Each lane holds pairs of neighbouring columns, in an upper and a lower row.
template <class A, int Cols>
struct Fragment {
  A values[Cols / 8][4] = {};

  // Calls body(half, row, col, first, second) for each pair. `half` is 0 in the upper row, and rows count from the
  // block's first warp.
  template <class Body>
  __device__ __forceinline__ void for_each_pair(Body body) {
#pragma unroll
    for (int group = 0; group < Cols / 8; ++group) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        body(half, row_of(half), 8 * group + accumulator_column(0), values[group][2 * half],
             values[group][2 * half + 1]);
      }
    }
  }

  // Calls body(half, value, the same element of `other`).
  template <class Body>
  __device__ __forceinline__ void zip(Fragment& other, Body body) {
#pragma unroll
    for (int index = 0; index < Cols / 2; ++index) {
      body(index % 4 / 2, values[index / 4][index % 4], other.values[index / 4][index % 4]);
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each(Body body) {
    zip(*this, [&](int half, A& value, A&) { body(half, value); });
  }

  template <class Target>
  __device__ __forceinline__ void store_to(Target& tile) {
    for_each_pair([&](int, int row, int col, A first, A second) { store(tile[row] + col, {first, second}); });
  }

  static __device__ __forceinline__ int row_of(int half) {
    return warp_index() * kWarpRows + accumulator_row(2 * half);
  }
};

// sums += the warp's rows of left @ right^T. Columns from `depth` on hold zeros.
template <class T, int Size, int Width>
__device__ __forceinline__ void add_row_products(Fragment<Acc<T>, Size>& sums, Tile<T, Size, Width>& left,
                                                 Tile<T, Size, Width>& right, int depth) {
  if constexpr (sizeof(T) == 2) {
    constexpr int kStride = Tile<T, Size, Width>::kStride;
#pragma unroll
    for (int k = 0; k < Width; k += 16) {
      uint32_t a[4];
      load_a_mk(a, left[warp_index() * kWarpRows] + k, kStride);
#pragma unroll
      for (int group = 0; group < Size / 8; group += 2) {
        uint32_t b[2][2];
        load_b_nk(b[0], b[1], right[8 * group] + k, kStride);
        mma<T>(sums.values[group], a, b[0]);
        mma<T>(sums.values[group + 1], a, b[1]);
      }
    }
  } else {
    constexpr int kStep = kVectorWidth<T>;
#pragma unroll 1
    for (int k = 0; k < depth; k += kStep) {
      T a[2][kStep];
      load(a[0], left[sums.row_of(0)] + k);
      load(a[1], left[sums.row_of(1)] + k);
#pragma unroll
      for (int index = 0; index < Size / 4; ++index) {
        T b[kStep];
        load(b, right[index / 2 * 8 + accumulator_column(index % 2)] + k);
#pragma unroll
        for (int step = 0; step < 2 * kStep; ++step) {
          T& sum = sums.values[index / 2][step % 2 * 2 + index % 2];
          sum = fma(a[step % 2][step / 2], b[step / 2], sum);
        }
      }
    }
  }
}

namespace detail {

// sums += a @ right[k .. k + 16]
template <class T, int Size, int Width>
__device__ __forceinline__ void add_step(Fragment<float, Width>& sums, const uint32_t (&a)[4],
                                         Tile<T, Size, Width>& right, int k) {
#pragma unroll
  for (int group = 0; group < Width / 8; group += 2) {
    uint32_t b[2][2];
    load_b_kn(b[0], b[1], right[k] + 8 * group, Tile<T, Size, Width>::kStride);
    mma<T>(sums.values[group], a, b[0]);
    mma<T>(sums.values[group + 1], a, b[1]);
  }
}

// sums += left @ right, where left(row, k) gives an element.
template <class T, int Size, int Width, class Left>
__device__ __forceinline__ void add_exactly(Fragment<T, Width>& sums, Left left, Tile<T, Size, Width>& right) {
#pragma unroll 2
  for (int k = 0; k < Size; ++k) {
    const T a[2] = {left(sums.row_of(0), k), left(sums.row_of(1), k)};
#pragma unroll
    for (int group = 0; group < Width / 8; ++group) {
      T b[2];
      load(b, right[k] + 8 * group + accumulator_column(0));
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        sums.values[group][index] = fma(a[index / 2], b[index % 2], sums.values[group][index]);
      }
    }
  }
}

}  // namespace detail

// sums += weights @ right, with the weights rounded to T. Only float and double use the warp's rows of `spare`.
template <class T, int Size, int Width>
__device__ __forceinline__ void add_weighted(Fragment<Acc<T>, Width>& sums, Fragment<Acc<T>, Size>& weights,
                                             Tile<T, Size, Width>& right, Tile<T, Size, Size>& spare) {
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int k = 0; k < Size; k += 16) {
      uint32_t a[4];
      accumulators_to_a<T>(a, weights.values[k / 8], weights.values[k / 8 + 1]);
      detail::add_step(sums, a, right, k);
    }
  } else {
    weights.store_to(spare);
    __syncwarp();
    detail::add_exactly(sums, [&](int row, int k) { return spare[row][k]; }, right);
    __syncwarp();
  }
}

// sums += the warp's rows of weights^T @ right
template <class T, int Size, int Width>
__device__ __forceinline__ void add_transposed(Fragment<Acc<T>, Width>& sums, Tile<T, Size, Size>& weights,
                                               Tile<T, Size, Width>& right) {
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int k = 0; k < Size; k += 16) {
      uint32_t a[4];
      load_a_km(a, weights[k] + warp_index() * kWarpRows, Tile<T, Size, Size>::kStride);
      detail::add_step(sums, a, right, k);
    }
  } else {
    detail::add_exactly(sums, [&](int row, int k) { return weights[k][row]; }, right);
  }
}

}  // namespace fusedops::gate_attention

// Tensor cores: one warp adds A [16, 16] @ B [16, 8], in bfloat16 or float16, to C [16, 8] in float32.
//
// With lane = 4g + t, and a register holding two neighbours along k (the lower k in its lower half):
//   a[0] = A[g, 2t..]   a[1] = A[g + 8, 2t..]   a[2] = A[g, 2t + 8..]   a[3] = A[g + 8, 2t + 8..]
//   b[0] = B[2t.., g]   b[1] = B[2t + 8.., g]
//   c[0], c[1] = C[g, 2t], C[g, 2t + 1]         c[2], c[3] = C[g + 8, 2t], C[g + 8, 2t + 1]
//
// The loaders read a [16, 16] tile in shared memory, whose address and row stride are multiples of 16 bytes. A stride
// that is an odd multiple of 16 bytes avoids bank conflicts. The whole warp calls each function together.
#pragma once

#include <type_traits>

#include <fusedops/detail/cuda/numeric.cuh>
#include <fusedops/detail/cuda/ptx.cuh>
#include <fusedops/detail/cuda/reduce.cuh>

namespace fusedops::cuda {

template <class T>
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  static_assert(sizeof(T) == 2);
  if constexpr (std::is_same_v<T, BFloat16>) {
    ptx::mma_bfloat16(c, a, b);
  } else {
    ptx::mma_float16(c, a, b);
  }
}

// Where c[i] lies in C.
__device__ __forceinline__ int accumulator_row(int i) { return lane_index() / 4 + i / 2 * 8; }
__device__ __forceinline__ int accumulator_column(int i) { return lane_index() % 4 * 2 + i % 2; }

namespace detail {

// Registers 1 and 2 take the quadrants below and beside the first, in that order if `DownFirst`.
template <bool DownFirst, bool Transposed, class T>
__device__ __forceinline__ void load_quadrants(uint32_t (&registers)[4], const T* tile, int stride) {
  static_assert(sizeof(T) == 2);
  const int quadrant = lane_index() / 8;
  const int row = lane_index() % 8 + (DownFirst ? quadrant % 2 : quadrant / 2) * 8;
  const int column = (DownFirst ? quadrant / 2 : quadrant % 2) * 8;
  ptx::ldmatrix<Transposed>(registers, tile + row * stride + column);
}

template <bool Transposed, class T>
__device__ __forceinline__ void load_b_pair(uint32_t (&left)[2], uint32_t (&right)[2], const T* tile, int stride) {
  uint32_t registers[4];
  load_quadrants<Transposed, Transposed>(registers, tile, stride);
  left[0] = registers[0];
  left[1] = registers[1];
  right[0] = registers[2];
  right[1] = registers[3];
}

}  // namespace detail

// A[m, k] = tile[m * stride + k]
template <class T>
__device__ __forceinline__ void load_a_mk(uint32_t (&a)[4], const T* tile, int stride) {
  detail::load_quadrants<true, false>(a, tile, stride);
}

// A[m, k] = tile[k * stride + m]
template <class T>
__device__ __forceinline__ void load_a_km(uint32_t (&a)[4], const T* tile, int stride) {
  detail::load_quadrants<false, true>(a, tile, stride);
}

// Two B fragments, for columns 0-7 and 8-15, with B[k, n] = tile[n * stride + k]
template <class T>
__device__ __forceinline__ void load_b_nk(uint32_t (&left)[2], uint32_t (&right)[2], const T* tile, int stride) {
  detail::load_b_pair<false>(left, right, tile, stride);
}

// The same with B[k, n] = tile[k * stride + n]
template <class T>
__device__ __forceinline__ void load_b_kn(uint32_t (&left)[2], uint32_t (&right)[2], const T* tile, int stride) {
  detail::load_b_pair<true>(left, right, tile, stride);
}

// Rounds two accumulators that lie side by side into the A of a further product, with no trip through memory.
template <class T>
__device__ __forceinline__ void accumulators_to_a(uint32_t (&a)[4], const float (&left)[4], const float (&right)[4]) {
  a[0] = pack_pair<T>(left[0], left[1]);
  a[1] = pack_pair<T>(left[2], left[3]);
  a[2] = pack_pair<T>(right[0], right[1]);
  a[3] = pack_pair<T>(right[2], right[3]);
}

}  // namespace fusedops::cuda

// Reductions over warps and blocks. Every thread takes part and receives the result, which has the same bits in all
// of them and from run to run. Blocks are one-dimensional and made of whole warps.
#pragma once

#include <cuda_runtime.h>

namespace fusedops::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

// Over each aligned group of `Width` lanes. A row of an mma accumulator lies in a group of 4.
template <int Width = kWarpSize, class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int distance = Width / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// As fmax does, this ignores a NaN.
template <int Width = kWarpSize, class T>
__device__ __forceinline__ T warp_max(T value) {
#pragma unroll
  for (int distance = Width / 2; distance > 0; distance /= 2) {
    value = fmax(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Sums each of `values` over the block. `scratch` is shared memory with N elements for each warp, and is free again on
// return.
template <class T, int N>
__device__ __forceinline__ void block_sum(T (&values)[N], T* scratch) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = warp_sum(values[i]);
  }
  const int warps = blockDim.x / kWarpSize;
  if (warps == 1) {
    return;
  }
  if (lane_index() == 0) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      scratch[warp_index() * N + i] = values[i];
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = scratch[i];
  }
#pragma unroll 1
  for (int warp = 1; warp < warps; ++warp) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] += scratch[warp * N + i];
    }
  }
  __syncthreads();
}

// `scratch` is shared memory with an element for each warp, and is free again on return. A NaN is ignored.
template <class T>
__device__ __forceinline__ T block_max(T value, T* scratch) {
  value = warp_max(value);
  if (lane_index() == 0) {
    scratch[warp_index()] = value;
  }
  __syncthreads();
  value = warp_max(scratch[lane_index() % (blockDim.x / kWarpSize)]);
  __syncthreads();
  return value;
}

}  // namespace fusedops::cuda

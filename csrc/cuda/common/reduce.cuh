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

// Over each aligned group of `warps` warps. `scratch` is shared memory with an element for each warp of the block,
// and is free again on return.
template <class T>
__device__ __forceinline__ T sum_over_warps(T value, int warps, T* scratch) {
  value = warp_sum(value);
  if (warps == 1) {
    return value;
  }
  if (lane_index() == 0) {
    scratch[warp_index()] = value;
  }
  __syncthreads();
  const T* group = scratch + warp_index() / warps * warps;
  T total = group[0];
  for (int warp = 1; warp < warps; ++warp) {
    total += group[warp];
  }
  __syncthreads();
  return total;
}

}  // namespace fusedops::cuda

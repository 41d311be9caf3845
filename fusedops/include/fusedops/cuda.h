// The toolkit for CUDA kernels, in the namespace fusedops::cuda. It includes no torch header.
//
// These names are public, and docs/fast_kernels.md describes them. The others that detail/ declares may change.
//   types      Acc
//   launches   launch, Launch, Grid, device_limits, shared_memory
//   memory     load, store, kVectorWidth, widen, narrow
//   sums       warp_sum, warp_max, block_sum, block_max, kWarpSize, lane_index, warp_index
#pragma once

#include <fusedops/detail/cuda/access.cuh>
#include <fusedops/detail/cuda/launch.cuh>
#include <fusedops/detail/cuda/reduce.cuh>

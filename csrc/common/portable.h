// What headers shared by the CPU and the CUDA kernels need in order to compile for both.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FUSEDOPS_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FUSEDOPS_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace fusedops {

FUSEDOPS_HOST_DEVICE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

FUSEDOPS_HOST_DEVICE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace fusedops

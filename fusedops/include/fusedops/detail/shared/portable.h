// What headers shared by the CPU and the CUDA kernels need in order to compile for both.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FUSEDOPS_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define FUSEDOPS_HOST_DEVICE inline __attribute__((always_inline))
#endif

// Marks what fusedops/src/<part>/ defines. The tag becomes a piece of the symbol's name, from which the build learns
// which parts a library calls. It compiles only those, once for all libraries.
#define FUSEDOPS_PART(part) __attribute__((abi_tag("fusedops_part_" #part)))

namespace fusedops {

FUSEDOPS_HOST_DEVICE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

FUSEDOPS_HOST_DEVICE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace fusedops

// The primitives of lanes.h on a GPU's special function units, for kernels that would otherwise wait for arithmetic.
// numeric.cuh gives their errors.
#pragma once

#include <fusedops/detail/elementwise/lanes.h>

#include <fusedops/detail/cuda/numeric.cuh>

namespace fusedops::detail::elementwise {

// S is the type in which results will be stored.
template <typename T, typename S>
struct QuickLanes : Lanes<T> {
  static __device__ __forceinline__ T exp(T x) { return cuda::fast_exp(x); }
  static __device__ __forceinline__ T sigmoid(T x) { return cuda::sigmoid(x); }
  static __device__ __forceinline__ T normal_pdf(T x) { return T(0.3989422804014327) * exp(T(-0.5) * x * x); }

  static __device__ __forceinline__ T normal_cdf(T x) {
    if constexpr (std::is_same_v<S, BFloat16> || std::is_same_v<S, Float16>) {
      // Abramowitz and Stegun's formula 26.2.17 shares the density with the slope, and its error of 7.5e-8 is far below
      // a half type's rounding.
      const T t = cuda::ptx::reciprocal(1.0f + 0.2316419f * fabsf(x));
      const T series = 0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
      const T tail = normal_pdf(x) * t * series;
      return x < 0 ? tail : 1 - tail;
    } else {
      return T(0.5) * (1 + ::erf(x * T(0.7071067811865476)));
    }
  }
};

// A result stored as float would show those errors.
template <typename T>
struct QuickLanes<T, float> : Lanes<T> {};

}  // namespace fusedops::detail::elementwise

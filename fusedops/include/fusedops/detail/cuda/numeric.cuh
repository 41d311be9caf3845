// Conversions between the four element types and the type that arithmetic runs in, and the special functions.
#pragma once

#include <cstdint>
#include <type_traits>

#include <fusedops/detail/shared/dtype.h>
#include <fusedops/detail/cuda/ptx.cuh>

namespace fusedops::cuda {

__device__ __forceinline__ double widen(double value) { return value; }
__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ float widen(BFloat16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }
__device__ __forceinline__ float widen(Float16 value) { return ptx::widen_float16(value.bits); }

// torch's own half types
template <class T, class = std::enable_if_t<sizeof(T) == 2>>
__device__ __forceinline__ float widen(T value) {
  return widen(StorageOf<T>{value.x});
}

// Two 16-bit elements in a register, as they would lie in memory. One instruction rounds both.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float first, float second) {
  static_assert(sizeof(T) == 2);
  return std::is_same_v<StorageOf<T>, BFloat16> ? ptx::pack_bfloat16(first, second) : ptx::pack_float16(first, second);
}

template <class T>
__device__ __forceinline__ T narrow(Acc<T> value) {
  if constexpr (!std::is_same_v<T, StorageOf<T>>) {
    return T(narrow<StorageOf<T>>(value).bits, T::from_bits());
  } else if constexpr (sizeof(T) == 2) {
    return T{static_cast<uint16_t>(pack_pair<T>(value, 0.0f))};
  } else {
    return value;
  }
}

constexpr double kLog2E = 1.4426950408889634;

// In float32, two instructions with a relative error of about (2 + |x|) * 2^-23. It keeps a NaN, and gives 0 for -inf.
__device__ __forceinline__ float fast_exp(float x) { return ptx::exp2(x * static_cast<float>(kLog2E)); }
__device__ __forceinline__ double fast_exp(double x) { return exp(x); }

__device__ __forceinline__ float fast_exp2(float x) { return ptx::exp2(x); }
__device__ __forceinline__ double fast_exp2(double x) { return exp2(x); }

__device__ __forceinline__ float sigmoid(float x) { return ptx::reciprocal(1.0f + fast_exp(-x)); }
__device__ __forceinline__ double sigmoid(double x) { return 1.0 / (1.0 + exp(-x)); }

}  // namespace fusedops::cuda

// One unit for each thread: the Lanes of ops/gru/cell.h.
#pragma once

#include <fusedops/detail/cuda/numeric.cuh>

#include "ops/gru/cell.h"

namespace fusedops::gru {

template <class T>
struct UnitLane {
  using Value = T;

  int64_t unit;

  template <class S>
  __device__ __forceinline__ T load(const S* row) const {
    return cuda::widen(row[unit]);
  }

  template <class S>
  __device__ __forceinline__ void store(S* row, T value) const {
    row[unit] = cuda::narrow<S>(value);
  }

  static __device__ __forceinline__ T sigmoid(T x) { return cuda::sigmoid(x); }

  static __device__ __forceinline__ T tanh(T x) {
    if constexpr (std::is_same_v<T, float>) {
      return tanhf(x);
    } else {
      return ::tanh(x);
    }
  }
};

}  // namespace fusedops::gru

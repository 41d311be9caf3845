// One unit for each thread: the Lanes of ops/recurrent/units.h.
#pragma once

#include <fusedops/detail/elementwise/activations.h>

#include <fusedops/detail/cuda/numeric.cuh>

#include "ops/recurrent/units.h"

namespace fusedops::recurrent {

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

  template <Activation Kind>
  static __device__ __forceinline__ T activate(T x) {
    return evaluate<Kind>(x).value;
  }

  template <class Function, class... Values>
  static __device__ __forceinline__ T each(Function function, Values... values) {
    return function(values...);
  }
};

}  // namespace fusedops::recurrent

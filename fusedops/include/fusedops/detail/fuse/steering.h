// For the Maps and Scans that `fuse` writes for CUDA: three primitives of fusedops/fusing/primitives.py, on dual
// numbers.
#pragma once

#include <fusedops/elementwise.h>

namespace fusedops::detail::elementwise {

// `value`, with the derivatives of `other`.
template <typename N>
FUSEDOPS_HOST_DEVICE N grafted(const N& value, const N&) {
  return value;
}

template <typename R, int... K>
FUSEDOPS_HOST_DEVICE Dual<R, K...> grafted(const Dual<R, K...>& value, const Dual<R, K...>& other) {
  return {grafted(value.value, other.value), other.by[K]...};
}

// `value`, whose derivative by x is `slope`.
template <typename N>
FUSEDOPS_HOST_DEVICE N sloped(const N& value, const N&, const N&) {
  return value;
}

template <typename R, int... K>
FUSEDOPS_HOST_DEVICE Dual<R, K...> sloped(const Dual<R, K...>& value, const Dual<R, K...>& x,
                                          const Dual<R, K...>& slope) {
  return x.through(sloped(value.value, x.value, slope.value), slope.value);
}

// torch.where, whose gradient is NaN where the slope of the side that it does not take is not finite.
template <typename N>
FUSEDOPS_HOST_DEVICE N torch_where(const N& condition, const N& a, const N& b) {
  return where(condition, a, b);
}

template <typename R, int... K>
FUSEDOPS_HOST_DEVICE Dual<R, K...> torch_where(const Dual<R, K...>& condition, const Dual<R, K...>& a,
                                               const Dual<R, K...>& b) {
  const R& takes_a = condition.value;
  return {torch_where(takes_a, a.value, b.value), Tangent<R>{a.by[K].times(takes_a).plus(b.by[K].times(!takes_a)).slope,
                                                             a.by[K].live || b.by[K].live, true}...};
}

}  // namespace fusedops::detail::elementwise

// The primitives under a function's numbers, for a float or a double. vector_lanes.h has them for the CPU's vectors.
#pragma once

#include <fusedops/detail/shared/portable.h>
#include <math.h>
#include <stdlib.h>

#include <type_traits>

namespace fusedops::detail::elementwise {

template <typename V>
struct Lanes;

template <typename T>
  requires std::is_floating_point_v<T>
struct Lanes<T> {
  using Element = T;
  // For wide.h, beside a double.
  using Signed = int64_t;
  using Unsigned = uint64_t;

  static FUSEDOPS_HOST_DEVICE T from_integers(Signed value) { return static_cast<T>(value); }

  static FUSEDOPS_HOST_DEVICE T splat(T value) { return value; }

  // function(lanes...), which may use comparisons and `?:`.
  template <typename Function, typename... Args>
  static FUSEDOPS_HOST_DEVICE T each(Function function, Args... args) {
    return function(args...);
  }

  static FUSEDOPS_HOST_DEVICE T abs(T x) { return ::fabs(x); }
  static FUSEDOPS_HOST_DEVICE T floor(T x) { return ::floor(x); }
  static FUSEDOPS_HOST_DEVICE T round(T x) { return ::rint(x); }
  static FUSEDOPS_HOST_DEVICE T sqrt(T x) { return ::sqrt(x); }
  static FUSEDOPS_HOST_DEVICE T exp(T x) { return ::exp(x); }
  static FUSEDOPS_HOST_DEVICE T expm1(T x) { return ::expm1(x); }
  static FUSEDOPS_HOST_DEVICE T log(T x) { return ::log(x); }
  static FUSEDOPS_HOST_DEVICE T log1p(T x) { return ::log1p(x); }
  static FUSEDOPS_HOST_DEVICE T pow(T x, T y) { return ::pow(x, y); }
  static FUSEDOPS_HOST_DEVICE T sin(T x) { return ::sin(x); }
  static FUSEDOPS_HOST_DEVICE T cos(T x) { return ::cos(x); }
  static FUSEDOPS_HOST_DEVICE T tanh(T x) { return ::tanh(x); }
  static FUSEDOPS_HOST_DEVICE T erf(T x) { return ::erf(x); }
  static FUSEDOPS_HOST_DEVICE T sigmoid(T x) { return 1 / (1 + ::exp(-x)); }
  static FUSEDOPS_HOST_DEVICE T normal_cdf(T x) { return T(0.5) * ::erfc(x * T(-0.7071067811865476)); }
  static FUSEDOPS_HOST_DEVICE T normal_pdf(T x) { return T(0.3989422804014327) * ::exp(x * x * T(-0.5)); }
};

}  // namespace fusedops::detail::elementwise

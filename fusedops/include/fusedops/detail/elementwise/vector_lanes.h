// The primitives of lanes.h for the CPU's vectors, and for bundles of them.
//
// What the toolkit lacks comes from glibc's libmvec, which -lm links. Without it, libm takes one lane at a time.
#pragma once

#include <fusedops/detail/cpu/vec_math.h>
#include <fusedops/detail/elementwise/lanes.h>

// The x86 vector function ABI puts the instruction set and the number of lanes in a function's name.
#if defined(FUSEDOPS_BACKEND_AVX512)
#define FUSEDOPS_DETAIL_MVEC_FLOAT "_ZGVeN16"
#define FUSEDOPS_DETAIL_MVEC_DOUBLE "_ZGVeN8"
#elif defined(FUSEDOPS_BACKEND_AVX2)
#define FUSEDOPS_DETAIL_MVEC_FLOAT "_ZGVdN8"
#define FUSEDOPS_DETAIL_MVEC_DOUBLE "_ZGVdN4"
#else
#define FUSEDOPS_DETAIL_MVEC_FLOAT "_ZGVbN4"
#define FUSEDOPS_DETAIL_MVEC_DOUBLE "_ZGVbN2"
#endif

// The 2.x release of glibc, where it has these functions.
#if defined(__x86_64__) && defined(__GLIBC__)
#define FUSEDOPS_DETAIL_MVEC_RELEASE __GLIBC_MINOR__
#else
#define FUSEDOPS_DETAIL_MVEC_RELEASE 0
#endif

namespace fusedops::detail::elementwise {
namespace mvec {

// `const` lets the compiler share a call between a value and its derivative, and drop one that is not used.
#define FUSEDOPS_DETAIL_MVEC(name, since, signature, ...)                                                      \
  [[gnu::const]] cpu::Vec<float> name##_vector(cpu::Vec<float> __VA_OPT__(, cpu::Vec<float>)) noexcept asm(    \
      FUSEDOPS_DETAIL_MVEC_FLOAT signature #name "f");                                                         \
  [[gnu::const]] cpu::Vec<double> name##_vector(cpu::Vec<double> __VA_OPT__(, cpu::Vec<double>)) noexcept asm( \
      FUSEDOPS_DETAIL_MVEC_DOUBLE signature #name);                                                            \
  template <typename V, typename... Rest>                                                                      \
  FUSEDOPS_INLINE V name(V x, Rest... rest) {                                                                  \
    if constexpr (FUSEDOPS_DETAIL_MVEC_RELEASE >= since) {                                                     \
      return name##_vector(x, rest...);                                                                        \
    } else {                                                                                                   \
      return by_lane<Lanes<cpu::Element<V>>::name>(x, rest...);                                                \
    }                                                                                                          \
  }

template <auto Function, typename V, typename... Rest>
[[gnu::const, gnu::noinline]] V by_lane(V x, Rest... rest) {
  for (int lane = 0; lane < cpu::kLanes<cpu::Element<V>>; ++lane) {
    x[lane] = Function(x[lane], rest[lane]...);
  }
  return x;
}

FUSEDOPS_DETAIL_MVEC(sin, 22, "v_")
FUSEDOPS_DETAIL_MVEC(cos, 22, "v_")
FUSEDOPS_DETAIL_MVEC(log, 22, "v_")
FUSEDOPS_DETAIL_MVEC(pow, 22, "vv_", binary)
FUSEDOPS_DETAIL_MVEC(expm1, 35, "v_")
FUSEDOPS_DETAIL_MVEC(log1p, 35, "v_")
FUSEDOPS_DETAIL_MVEC(erf, 35, "v_")
#undef FUSEDOPS_DETAIL_MVEC

}  // namespace mvec

// Adding 2^(mantissa bits) rounds to an integer, a tie to the even one, and anything larger is one already.
template <typename V>
FUSEDOPS_INLINE V vector_round(V x) {
  using T = cpu::Element<V>;
  constexpr T kWhole = sizeof(T) == 4 ? 0x1p23 : 0x1p52;
  const V magnitude = (cpu::abs(x) + kWhole) - kWhole;
  const V nearest = x < T(0) ? -magnitude : magnitude;
  return (cpu::abs(x) < kWhole) & (x != T(0)) ? nearest : x;
}

template <typename V>
FUSEDOPS_INLINE V vector_floor(V x) {
  const V nearest = vector_round(x);
  return nearest > x ? nearest - cpu::Element<V>(1) : nearest;
}

template <typename V>
  requires requires(V v) { v[0]; }
struct Lanes<V> {
  using Element = cpu::Element<V>;
  using Part = cpu::Vec<Element>;
  using Signed = cpu::Vec<int64_t>;
  using Unsigned = cpu::Vec<uint64_t>;

  static FUSEDOPS_INLINE V from_integers(Signed values) { return __builtin_convertvector(values, V); }

  static FUSEDOPS_INLINE V splat(Element value) {
    return each([=](Part) { return cpu::broadcast(value); }, V{});
  }

  template <typename Function, typename... Args>
  static FUSEDOPS_INLINE V each(Function function, const Args&... args) {
    return cpu::zip(function, args...);
  }

  static FUSEDOPS_INLINE V abs(V x) {
    return each([](Part v) { return cpu::abs(v); }, x);
  }
  static FUSEDOPS_INLINE V floor(V x) {
    return each([](Part v) { return vector_floor(v); }, x);
  }
  static FUSEDOPS_INLINE V round(V x) {
    return each([](Part v) { return vector_round(v); }, x);
  }
  static FUSEDOPS_INLINE V sqrt(V x) {
    return each([](Part v) { return cpu::sqrt(v); }, x);
  }
  static FUSEDOPS_INLINE V expm1(V x) {
    return each([](Part v) { return mvec::expm1(v); }, x);
  }
  static FUSEDOPS_INLINE V log(V x) {
    return each([](Part v) { return mvec::log(v); }, x);
  }
  static FUSEDOPS_INLINE V log1p(V x) {
    return each([](Part v) { return mvec::log1p(v); }, x);
  }
  static FUSEDOPS_INLINE V pow(V x, V y) {
    return each([](Part a, Part b) { return mvec::pow(a, b); }, x, y);
  }
  static FUSEDOPS_INLINE V sin(V x) {
    return each([](Part v) { return mvec::sin(v); }, x);
  }
  static FUSEDOPS_INLINE V cos(V x) {
    return each([](Part v) { return mvec::cos(v); }, x);
  }
  static FUSEDOPS_INLINE V erf(V x) {
    return each([](Part v) { return mvec::erf(v); }, x);
  }
  static FUSEDOPS_INLINE V tanh(V x) { return cpu::tanh(x); }
  static FUSEDOPS_INLINE V sigmoid(V x) { return cpu::sigmoid(x); }
  static FUSEDOPS_INLINE V normal_cdf(V x) { return cpu::standard_normal(x).cdf; }
  static FUSEDOPS_INLINE V normal_pdf(V x) { return cpu::standard_normal(x).pdf; }
  static FUSEDOPS_INLINE V exp(V x) { return cpu::exp(x); }
};

}  // namespace fusedops::detail::elementwise

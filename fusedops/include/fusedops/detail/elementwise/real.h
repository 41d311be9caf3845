// The number that a function computes with where no derivative is wanted: one element, or a vector of them.
//
// A truth value is a number too, 1 or 0, so a function has one type throughout. Operators and functions are hidden
// friends: the author's unqualified `exp(x)` finds them, and they collide with nothing.
#pragma once

#include <fusedops/detail/elementwise/lanes.h>

namespace fusedops::detail::elementwise {

// A literal or an attribute.
template <typename P>
concept Plain = std::is_arithmetic_v<P>;

// Above it, torch's softplus is the identity.
constexpr double kSoftplusThreshold = 20;

// What follows from the primitives of the number N.
template <typename N>
struct Arithmetic {
  FUSEDOPS_HOST_DEVICE operator double() const {
    static_assert(sizeof(N) == 0,
                  "a tensor's value in a FUSEDOPS_FUNCTION is no C++ number. Write where(condition, a, b) for `if` and "
                  "`?:`, `auto y` for `float y`, and exp(x) for std::exp(x)");
    return 0;
  }

#define FUSEDOPS_DETAIL_MIXED(name)                     \
  template <Plain P>                                    \
  friend FUSEDOPS_HOST_DEVICE N name(const N& a, P b) { \
    return name(a, N(b));                               \
  }                                                     \
  template <Plain P>                                    \
  friend FUSEDOPS_HOST_DEVICE N name(P a, const N& b) { \
    return name(N(a), b);                               \
  }
  FUSEDOPS_DETAIL_MIXED(operator+)
  FUSEDOPS_DETAIL_MIXED(operator-)
  FUSEDOPS_DETAIL_MIXED(operator*)
  FUSEDOPS_DETAIL_MIXED(operator/)
  FUSEDOPS_DETAIL_MIXED(operator<)
  FUSEDOPS_DETAIL_MIXED(operator<=)
  FUSEDOPS_DETAIL_MIXED(operator>)
  FUSEDOPS_DETAIL_MIXED(operator>=)
  FUSEDOPS_DETAIL_MIXED(operator==)
  FUSEDOPS_DETAIL_MIXED(operator!=)
  FUSEDOPS_DETAIL_MIXED(operator&&)
  FUSEDOPS_DETAIL_MIXED(operator||)
  FUSEDOPS_DETAIL_MIXED(min)
  FUSEDOPS_DETAIL_MIXED(max)
#undef FUSEDOPS_DETAIL_MIXED

  template <Plain P>
  friend FUSEDOPS_HOST_DEVICE N pow(P a, const N& b) {
    return pow(N(a), b);
  }

  friend FUSEDOPS_HOST_DEVICE N operator+(const N& a) { return a; }
  friend FUSEDOPS_HOST_DEVICE N operator>(const N& a, const N& b) { return b < a; }
  friend FUSEDOPS_HOST_DEVICE N operator>=(const N& a, const N& b) { return b <= a; }
  friend FUSEDOPS_HOST_DEVICE N operator!(const N& a) { return a == 0; }
  friend FUSEDOPS_HOST_DEVICE N operator&&(const N& a, const N& b) { return detach(where(a, b != 0, 0)); }
  friend FUSEDOPS_HOST_DEVICE N operator||(const N& a, const N& b) { return detach(where(a, 1, b != 0)); }
  friend FUSEDOPS_HOST_DEVICE N& operator+=(N& a, const N& b) { return a = a + b; }
  friend FUSEDOPS_HOST_DEVICE N& operator-=(N& a, const N& b) { return a = a - b; }
  friend FUSEDOPS_HOST_DEVICE N& operator*=(N& a, const N& b) { return a = a * b; }
  friend FUSEDOPS_HOST_DEVICE N& operator/=(N& a, const N& b) { return a = a / b; }

  // The rest take this base class, which is a worse match than N: an author's own template of the same name wins.
  friend FUSEDOPS_HOST_DEVICE N round(const Arithmetic& x) { return N::rounded(x.self()); }
  friend FUSEDOPS_HOST_DEVICE N sign(const Arithmetic& x) { return (x.self() > 0) - (x.self() < 0); }

  friend FUSEDOPS_HOST_DEVICE N clamp(const Arithmetic& x, const N& low, const N& high) {
    return N::clamped(x.self(), low, high);
  }

  template <Plain P>
  friend FUSEDOPS_HOST_DEVICE N clamp(P x, const N& low, const N& high) {
    return N::clamped(x, low, high);
  }

  friend FUSEDOPS_HOST_DEVICE N softplus(const Arithmetic& x) {
    return where(x.self() > kSoftplusThreshold, x.self(), log1p(exp(x.self())));
  }

  // Otherwise the compiler would pick the C library's, and report the conversion to double.
#define FUSEDOPS_DETAIL_NOT_PROVIDED(name) \
  template <typename... Rest>              \
  friend N name(const Arithmetic&, const Rest&...) = delete;
  FUSEDOPS_DETAIL_NOT_PROVIDED(acos)
  FUSEDOPS_DETAIL_NOT_PROVIDED(acosh)
  FUSEDOPS_DETAIL_NOT_PROVIDED(asin)
  FUSEDOPS_DETAIL_NOT_PROVIDED(asinh)
  FUSEDOPS_DETAIL_NOT_PROVIDED(atan)
  FUSEDOPS_DETAIL_NOT_PROVIDED(atan2)
  FUSEDOPS_DETAIL_NOT_PROVIDED(atanh)
  FUSEDOPS_DETAIL_NOT_PROVIDED(cbrt)
  FUSEDOPS_DETAIL_NOT_PROVIDED(ceil)
  FUSEDOPS_DETAIL_NOT_PROVIDED(copysign)
  FUSEDOPS_DETAIL_NOT_PROVIDED(cosh)
  FUSEDOPS_DETAIL_NOT_PROVIDED(erfc)
  FUSEDOPS_DETAIL_NOT_PROVIDED(exp10)
  FUSEDOPS_DETAIL_NOT_PROVIDED(exp2)
  FUSEDOPS_DETAIL_NOT_PROVIDED(fabs)
  FUSEDOPS_DETAIL_NOT_PROVIDED(fma)
  FUSEDOPS_DETAIL_NOT_PROVIDED(fmax)
  FUSEDOPS_DETAIL_NOT_PROVIDED(fmin)
  FUSEDOPS_DETAIL_NOT_PROVIDED(fmod)
  FUSEDOPS_DETAIL_NOT_PROVIDED(hypot)
  FUSEDOPS_DETAIL_NOT_PROVIDED(isfinite)
  FUSEDOPS_DETAIL_NOT_PROVIDED(isinf)
  FUSEDOPS_DETAIL_NOT_PROVIDED(isnan)
  FUSEDOPS_DETAIL_NOT_PROVIDED(lgamma)
  FUSEDOPS_DETAIL_NOT_PROVIDED(log10)
  FUSEDOPS_DETAIL_NOT_PROVIDED(log2)
  FUSEDOPS_DETAIL_NOT_PROVIDED(nearbyint)
  FUSEDOPS_DETAIL_NOT_PROVIDED(remainder)
  FUSEDOPS_DETAIL_NOT_PROVIDED(rint)
  FUSEDOPS_DETAIL_NOT_PROVIDED(signbit)
  FUSEDOPS_DETAIL_NOT_PROVIDED(sinh)
  FUSEDOPS_DETAIL_NOT_PROVIDED(tan)
  FUSEDOPS_DETAIL_NOT_PROVIDED(tgamma)
  FUSEDOPS_DETAIL_NOT_PROVIDED(trunc)
#undef FUSEDOPS_DETAIL_NOT_PROVIDED

  static FUSEDOPS_HOST_DEVICE N clamped(const N& x, const N& low, const N& high) { return min(max(x, low), high); }

  FUSEDOPS_HOST_DEVICE const N& self() const { return static_cast<const N&>(*this); }
};

// Selections on a float, a double or a vector X. nvcc cannot compile them as generic lambdas in Real's friends.
#define FUSEDOPS_DETAIL_SELECTION(Name, parameters, ...) \
  struct Name {                                          \
    template <typename X>                                \
    FUSEDOPS_HOST_DEVICE X operator() parameters const { \
      return __VA_ARGS__;                                \
    }                                                    \
  }
FUSEDOPS_DETAIL_SELECTION(Less, (X x, X y), x < y ? X{} + 1 : X{});
FUSEDOPS_DETAIL_SELECTION(AtMost, (X x, X y), x <= y ? X{} + 1 : X{});
FUSEDOPS_DETAIL_SELECTION(Equal, (X x, X y), x == y ? X{} + 1 : X{});
FUSEDOPS_DETAIL_SELECTION(Unequal, (X x, X y), x != y ? X{} + 1 : X{});
FUSEDOPS_DETAIL_SELECTION(Where, (X condition, X x, X y), condition != X{} ? x : y);
// A NaN on either side survives, as in torch.
FUSEDOPS_DETAIL_SELECTION(Least, (X x, X y), x != x ? x : x < y ? x : y);
FUSEDOPS_DETAIL_SELECTION(Greatest, (X x, X y), x != x ? x : x > y ? x : y);
// A product in which a zero on the left beats an infinity or a NaN on the right.
FUSEDOPS_DETAIL_SELECTION(Weighted, (X x, X y), x != X{} ? x * y : X{});
#undef FUSEDOPS_DETAIL_SELECTION

template <typename V, typename L = Lanes<V>>
struct Real : Arithmetic<Real<V, L>> {
  V lanes;

  Real() = default;
  template <Plain P>
  FUSEDOPS_HOST_DEVICE Real(P value) : lanes(L::splat(static_cast<typename L::Element>(value))) {}

  static FUSEDOPS_HOST_DEVICE Real of(const V& lanes) {
    Real real;
    real.lanes = lanes;
    return real;
  }

  // The loops move words, each a V. Only those of wide.h can hold integers.
  static FUSEDOPS_HOST_DEVICE Real of_word(const V& word, bool) { return of(word); }
  FUSEDOPS_HOST_DEVICE V word(bool) const { return lanes; }

  static FUSEDOPS_HOST_DEVICE Real rounded(const Real& x) { return of(L::round(x.lanes)); }

#define FUSEDOPS_DETAIL_BINARY(name, Selection)                         \
  friend FUSEDOPS_HOST_DEVICE Real name(const Real& a, const Real& b) { \
    return of(L::each(Selection(), a.lanes, b.lanes));                  \
  }
  FUSEDOPS_DETAIL_BINARY(operator<, Less)
  FUSEDOPS_DETAIL_BINARY(operator<=, AtMost)
  FUSEDOPS_DETAIL_BINARY(operator==, Equal)
  FUSEDOPS_DETAIL_BINARY(operator!=, Unequal)
  FUSEDOPS_DETAIL_BINARY(min, Least)
  FUSEDOPS_DETAIL_BINARY(max, Greatest)
  FUSEDOPS_DETAIL_BINARY(weighted, Weighted)
#undef FUSEDOPS_DETAIL_BINARY

  friend FUSEDOPS_HOST_DEVICE Real operator+(const Real& a, const Real& b) { return of(a.lanes + b.lanes); }
  friend FUSEDOPS_HOST_DEVICE Real operator-(const Real& a, const Real& b) { return of(a.lanes - b.lanes); }
  friend FUSEDOPS_HOST_DEVICE Real operator*(const Real& a, const Real& b) { return of(a.lanes * b.lanes); }
  friend FUSEDOPS_HOST_DEVICE Real operator/(const Real& a, const Real& b) { return of(a.lanes / b.lanes); }
  friend FUSEDOPS_HOST_DEVICE Real operator-(const Real& a) { return of(L::splat(-0.0) - a.lanes); }

  friend FUSEDOPS_HOST_DEVICE Real where(const Real& condition, const Real& a, const Real& b) {
    return of(L::each(Where(), condition.lanes, a.lanes, b.lanes));
  }

  friend FUSEDOPS_HOST_DEVICE Real detach(const Real& x) { return x; }
  friend FUSEDOPS_HOST_DEVICE Real abs(const Real& x) { return of(L::abs(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real floor(const Real& x) { return of(L::floor(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real sqrt(const Real& x) { return of(L::sqrt(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real rsqrt(const Real& x) { return 1 / sqrt(x); }
  friend FUSEDOPS_HOST_DEVICE Real exp(const Real& x) { return of(L::exp(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real expm1(const Real& x) { return of(L::expm1(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real log(const Real& x) { return of(L::log(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real log1p(const Real& x) { return of(L::log1p(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real sin(const Real& x) { return of(L::sin(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real cos(const Real& x) { return of(L::cos(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real tanh(const Real& x) { return of(L::tanh(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real sigmoid(const Real& x) { return of(L::sigmoid(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real erf(const Real& x) { return of(L::erf(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real normal_cdf(const Real& x) { return of(L::normal_cdf(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real normal_pdf(const Real& x) { return of(L::normal_pdf(x.lanes)); }
  friend FUSEDOPS_HOST_DEVICE Real pow(const Real& x, const Real& y) { return of(L::pow(x.lanes, y.lanes)); }

  // The common exponents need no logarithm.
  template <Plain P>
  friend FUSEDOPS_HOST_DEVICE Real pow(const Real& x, P exponent) {
    const double y = exponent;
    return y == 0      ? Real(1)
           : y == 1    ? x
           : y == 2    ? x * x
           : y == 3    ? x * x * x
           : y == -1   ? 1 / x
           : y == -2   ? 1 / (x * x)
           : y == 0.5  ? sqrt(x)
           : y == -0.5 ? rsqrt(x)
                       : pow(x, Real(y));
  }
};

}  // namespace fusedops::detail::elementwise

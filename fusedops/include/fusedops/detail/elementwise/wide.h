// The number that a function computes with beside float64, int32 and int64 tensors: a double, or an exact int64.
//
// As in torch, sums, products, comparisons and selections of integers are integers, which wrap at 2^63, and all else is
// real. Which of the two a number is depends on dtypes and attributes alone, so it is the same in every lane and step.
// The loops move either kind in a word of type double, which for an integer holds its bits.
#pragma once

#include <fusedops/detail/elementwise/real.h>

namespace fusedops::detail::elementwise {

// V is a double, or a vector of them.
template <typename V>
struct Wide : Arithmetic<Wide<V>> {
  using R = Real<V>;
  using Signed = typename Lanes<V>::Signed;
  using Unsigned = typename Lanes<V>::Unsigned;

  R real;  // of an integer too: the nearest double
  Signed integer;
  bool is_integer;

  Wide() = default;
  FUSEDOPS_HOST_DEVICE Wide(const R& real, const Signed& integer, bool is_integer)
      : real(real), integer(integer), is_integer(is_integer) {}
  template <Plain P>
  FUSEDOPS_HOST_DEVICE Wide(P value) : real(value), integer{}, is_integer(std::is_integral_v<P>) {
    if constexpr (std::is_integral_v<P>) {
      integer += static_cast<int64_t>(value);
    }
  }

  static FUSEDOPS_HOST_DEVICE Wide of_real(const R& real) { return {real, Signed{}, false}; }

  // An operation's result, given what it would be on integers and on reals.
  static FUSEDOPS_HOST_DEVICE Wide either(bool is_integer, const Signed& integer, const R& real) {
    return {is_integer ? R::of(Lanes<V>::from_integers(integer)) : real, integer, is_integer};
  }

  // A truth value is an integer, whatever was compared.
  static FUSEDOPS_HOST_DEVICE Wide truth(bool of_integers, const Signed& integer, const R& real) {
    const V lanes = of_integers ? (integer != Signed{} ? V{} + 1 : V{}) : real.lanes;
    return {R::of(lanes), lanes != V{} ? Signed{} + 1 : Signed{}, true};
  }

  static FUSEDOPS_HOST_DEVICE Wide of_word(const V& word, bool is_integer) {
    return either(is_integer, __builtin_bit_cast(Signed, word), R::of(word));
  }

  FUSEDOPS_HOST_DEVICE V word(bool as_integer) const {
    return as_integer ? __builtin_bit_cast(V, integer) : real.lanes;
  }

  // Unsigned, since signed overflow is undefined.
#define FUSEDOPS_DETAIL_WRAPPING(op)                                                                                   \
  friend FUSEDOPS_HOST_DEVICE Wide operator op(const Wide& a, const Wide& b) {                                         \
    return either(a.is_integer && b.is_integer, Signed(Unsigned(a.integer) op Unsigned(b.integer)), a.real op b.real); \
  }
  FUSEDOPS_DETAIL_WRAPPING(+)
  FUSEDOPS_DETAIL_WRAPPING(-)
  FUSEDOPS_DETAIL_WRAPPING(*)
#undef FUSEDOPS_DETAIL_WRAPPING

#define FUSEDOPS_DETAIL_SELECTING(name, Selection, result)                                                \
  friend FUSEDOPS_HOST_DEVICE Wide name(const Wide& a, const Wide& b) {                                   \
    return result(a.is_integer && b.is_integer, Selection()(a.integer, b.integer), name(a.real, b.real)); \
  }
  FUSEDOPS_DETAIL_SELECTING(operator<, Less, truth)
  FUSEDOPS_DETAIL_SELECTING(operator<=, AtMost, truth)
  FUSEDOPS_DETAIL_SELECTING(operator==, Equal, truth)
  FUSEDOPS_DETAIL_SELECTING(operator!=, Unequal, truth)
  FUSEDOPS_DETAIL_SELECTING(min, Least, either)
  FUSEDOPS_DETAIL_SELECTING(max, Greatest, either)
#undef FUSEDOPS_DETAIL_SELECTING

  friend FUSEDOPS_HOST_DEVICE Wide where(const Wide& condition, const Wide& a, const Wide& b) {
    return {where(condition.real, a.real, b.real), condition.real.lanes != V{} ? a.integer : b.integer,
            a.is_integer && b.is_integer};
  }

  friend FUSEDOPS_HOST_DEVICE Wide operator-(const Wide& x) {
    return either(x.is_integer, Signed(Unsigned{} - Unsigned(x.integer)), -x.real);
  }

  friend FUSEDOPS_HOST_DEVICE Wide abs(const Wide& x) {
    return either(x.is_integer, Greatest()(x.integer, (-x).integer), abs(x.real));
  }

  friend FUSEDOPS_HOST_DEVICE Wide detach(const Wide& x) { return x; }
  friend FUSEDOPS_HOST_DEVICE Wide floor(const Wide& x) { return {floor(x.real), x.integer, x.is_integer}; }
  static FUSEDOPS_HOST_DEVICE Wide rounded(const Wide& x) { return {round(x.real), x.integer, x.is_integer}; }

  template <Plain P>
  friend FUSEDOPS_HOST_DEVICE Wide pow(const Wide& x, P exponent) {
    if constexpr (std::is_integral_v<P>) {
      if (x.is_integer && static_cast<int64_t>(exponent) >= 0) {
        Unsigned power = Unsigned{} + 1;
        Unsigned square = Unsigned(x.integer);
        for (int64_t bits = exponent; bits != 0; bits /= 2) {
          power = bits % 2 != 0 ? power * square : power;
          square *= square;
        }
        return either(true, Signed(power), x.real);
      }
    }
    return of_real(pow(x.real, exponent));
  }

  friend FUSEDOPS_HOST_DEVICE Wide operator/(const Wide& a, const Wide& b) { return of_real(a.real / b.real); }
  friend FUSEDOPS_HOST_DEVICE Wide weighted(const Wide& a, const Wide& b) { return of_real(weighted(a.real, b.real)); }
  friend FUSEDOPS_HOST_DEVICE Wide pow(const Wide& a, const Wide& b) { return of_real(pow(a.real, b.real)); }

#define FUSEDOPS_DETAIL_REAL(name) \
  friend FUSEDOPS_HOST_DEVICE Wide name(const Wide& x) { return of_real(name(x.real)); }
  FUSEDOPS_DETAIL_REAL(sqrt)
  FUSEDOPS_DETAIL_REAL(rsqrt)
  FUSEDOPS_DETAIL_REAL(exp)
  FUSEDOPS_DETAIL_REAL(expm1)
  FUSEDOPS_DETAIL_REAL(log)
  FUSEDOPS_DETAIL_REAL(log1p)
  FUSEDOPS_DETAIL_REAL(sin)
  FUSEDOPS_DETAIL_REAL(cos)
  FUSEDOPS_DETAIL_REAL(tanh)
  FUSEDOPS_DETAIL_REAL(sigmoid)
  FUSEDOPS_DETAIL_REAL(erf)
  FUSEDOPS_DETAIL_REAL(normal_cdf)
  FUSEDOPS_DETAIL_REAL(normal_pdf)
#undef FUSEDOPS_DETAIL_REAL
};

// The number for words of type V: floats or doubles, or vectors of either.
template <typename V>
using NumberOf = std::conditional_t<std::is_same_v<typename Lanes<V>::Element, double>, Wide<V>, Real<V>>;

}  // namespace fusedops::detail::elementwise

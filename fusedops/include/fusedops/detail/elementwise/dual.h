// Dual numbers: a value and its derivatives by each of a function's parameters. Nested, they give second derivatives.
//
// Each tangent carries flags that say whether it can be other than zero. Once the function is inlined they are
// constants, and the compiler drops the arithmetic on the rest. They are members and not part of the type, so that an
// author can assign to a variable, loop, and branch on an attribute. The rules are torch's, at kinks too.
#pragma once

#include <fusedops/detail/elementwise/real.h>

#include <utility>

namespace fusedops::detail::elementwise {

template <typename R>
struct Tangent {
  // -0 where not `live`, since x + -0 is x for every x and so folds away.
  R slope;
  bool live;
  // It came through a selection, so its zeros must outlast an infinite factor, as they do in torch's reverse order.
  bool selected;

  static FUSEDOPS_HOST_DEVICE Tangent none() { return {R(-0.0), false, false}; }

  FUSEDOPS_HOST_DEVICE Tangent plus(const Tangent& other) const {
    return {slope + other.slope, live || other.live, selected || other.selected};
  }

  FUSEDOPS_HOST_DEVICE Tangent times(const R& factor) const {
    return {!live ? R(-0.0) : selected ? weighted(slope, factor) : slope * factor, live, selected};
  }

  FUSEDOPS_HOST_DEVICE Tangent negated() const { return {live ? -slope : R(-0.0), live, selected}; }

  FUSEDOPS_HOST_DEVICE Tangent weighted_by(const R& weight) const {
    return {live ? weighted(weight, slope) : R(-0.0), live, live};
  }

  FUSEDOPS_HOST_DEVICE Tangent chosen(const R& condition, const Tangent& otherwise) const {
    const bool any = live || otherwise.live;
    return {any ? where(condition, live ? slope : R(0), otherwise.live ? otherwise.slope : R(0)) : R(-0.0), any, any};
  }
};

// K is 0, 1, 2, ...: with a pack, every index is a constant from the start, and the tangents become registers early.
template <typename R, int... K>
struct Dual : Arithmetic<Dual<R, K...>> {
  R value;
  Tangent<R> by[sizeof...(K)];

  Dual() = default;
  template <Plain P>
  FUSEDOPS_HOST_DEVICE Dual(P value) : Dual(constant(R(value))) {}
  FUSEDOPS_HOST_DEVICE Dual(const R& value, const std::conditional_t<K == K, Tangent<R>, void>&... tangents)
      : value(value), by{tangents...} {}

  static FUSEDOPS_HOST_DEVICE Dual constant(const R& value) { return {value, (void(K), Tangent<R>::none())...}; }

  static FUSEDOPS_HOST_DEVICE Dual parameter(const R& value, int index) {
    return {value, (K == index ? Tangent<R>{R(1.0), true, false} : Tangent<R>::none())...};
  }

  // The chain rule: f(*this), given f and f' at this value.
  FUSEDOPS_HOST_DEVICE Dual through(const R& result, const R& slope) const { return {result, by[K].times(slope)...}; }

  friend FUSEDOPS_HOST_DEVICE Dual operator+(const Dual& a, const Dual& b) {
    return {a.value + b.value, a.by[K].plus(b.by[K])...};
  }

  friend FUSEDOPS_HOST_DEVICE Dual operator-(const Dual& a, const Dual& b) {
    return {a.value - b.value, a.by[K].plus(b.by[K].negated())...};
  }

  friend FUSEDOPS_HOST_DEVICE Dual operator-(const Dual& a) { return {-a.value, a.by[K].negated()...}; }

  friend FUSEDOPS_HOST_DEVICE Dual operator*(const Dual& a, const Dual& b) {
    return {a.value * b.value, a.by[K].times(b.value).plus(b.by[K].times(a.value))...};
  }

  friend FUSEDOPS_HOST_DEVICE Dual operator/(const Dual& a, const Dual& b) {
    const R quotient = a.value / b.value;
    const R by_a = 1 / b.value;
    const R by_b = -(quotient * by_a);
    return {quotient, a.by[K].times(by_a).plus(b.by[K].times(by_b))...};
  }

  friend FUSEDOPS_HOST_DEVICE Dual weighted(const Dual& a, const Dual& b) {
    return {weighted(a.value, b.value), a.by[K].times(b.value).plus(b.by[K].weighted_by(a.value))...};
  }

  friend FUSEDOPS_HOST_DEVICE Dual operator<(const Dual& a, const Dual& b) { return constant(a.value < b.value); }
  friend FUSEDOPS_HOST_DEVICE Dual operator<=(const Dual& a, const Dual& b) { return constant(a.value <= b.value); }
  friend FUSEDOPS_HOST_DEVICE Dual operator==(const Dual& a, const Dual& b) { return constant(a.value == b.value); }
  friend FUSEDOPS_HOST_DEVICE Dual operator!=(const Dual& a, const Dual& b) { return constant(a.value != b.value); }
  friend FUSEDOPS_HOST_DEVICE Dual detach(const Dual& x) { return constant(detach(x.value)); }
  friend FUSEDOPS_HOST_DEVICE Dual floor(const Dual& x) { return constant(floor(x.value)); }
  static FUSEDOPS_HOST_DEVICE Dual rounded(const Dual& x) { return constant(round(x.value)); }

  friend FUSEDOPS_HOST_DEVICE Dual where(const Dual& condition, const Dual& a, const Dual& b) {
    return {where(condition.value, a.value, b.value), a.by[K].chosen(condition.value, b.by[K])...};
  }

  // A tie shares the derivative equally. A NaN gives it to both.
  static FUSEDOPS_HOST_DEVICE Dual extreme(const R& result, const Dual& a, const R& a_loses, const Dual& b,
                                           const R& b_loses) {
    const R share = detach(where(a.value == b.value, 0.5, 1));
    const R of_a = detach(where(a_loses, 0, share));
    const R of_b = detach(where(b_loses, 0, share));
    return {result, a.by[K].weighted_by(of_a).plus(b.by[K].weighted_by(of_b))...};
  }

  friend FUSEDOPS_HOST_DEVICE Dual min(const Dual& a, const Dual& b) {
    return extreme(min(a.value, b.value), a, a.value > b.value, b, b.value > a.value);
  }

  friend FUSEDOPS_HOST_DEVICE Dual max(const Dual& a, const Dual& b) {
    return extreme(max(a.value, b.value), a, a.value < b.value, b, b.value < a.value);
  }

  // torch 2.13's rule: x has the whole derivative on a bound too, and a NaN has none.
  static FUSEDOPS_HOST_DEVICE Dual clamped(const Dual& x, const Dual& low, const Dual& high) {
    const R of_x = x.value >= low.value && x.value <= high.value;
    const R of_low = x.value < low.value && low.value < high.value;
    const R of_high = x.value > high.value || high.value < low.value;
    return {R::clamped(x.value, low.value, high.value),
            x.by[K].weighted_by(of_x).plus(low.by[K].weighted_by(of_low)).plus(high.by[K].weighted_by(of_high))...};
  }

  friend FUSEDOPS_HOST_DEVICE Dual abs(const Dual& x) { return x.through(abs(x.value), sign(x.value)); }
  friend FUSEDOPS_HOST_DEVICE Dual log(const Dual& x) { return x.through(log(x.value), 1 / x.value); }
  friend FUSEDOPS_HOST_DEVICE Dual log1p(const Dual& x) { return x.through(log1p(x.value), 1 / (x.value + 1)); }
  friend FUSEDOPS_HOST_DEVICE Dual sin(const Dual& x) { return x.through(sin(x.value), cos(x.value)); }
  friend FUSEDOPS_HOST_DEVICE Dual cos(const Dual& x) { return x.through(cos(x.value), -sin(x.value)); }

  friend FUSEDOPS_HOST_DEVICE Dual sqrt(const Dual& x) {
    const R y = sqrt(x.value);
    return x.through(y, 0.5 / y);
  }

  friend FUSEDOPS_HOST_DEVICE Dual rsqrt(const Dual& x) {
    const R y = rsqrt(x.value);
    return x.through(y, -0.5 * pow(y, 3));
  }

  friend FUSEDOPS_HOST_DEVICE Dual exp(const Dual& x) {
    const R y = exp(x.value);
    return x.through(y, y);
  }

  friend FUSEDOPS_HOST_DEVICE Dual expm1(const Dual& x) {
    const R y = expm1(x.value);
    return x.through(y, y + 1);
  }

  friend FUSEDOPS_HOST_DEVICE Dual tanh(const Dual& x) {
    const R y = tanh(x.value);
    return x.through(y, 1 - y * y);
  }

  friend FUSEDOPS_HOST_DEVICE Dual sigmoid(const Dual& x) {
    const R y = sigmoid(x.value);
    return x.through(y, (1 - y) * y);
  }

  friend FUSEDOPS_HOST_DEVICE Dual erf(const Dual& x) {
    return x.through(erf(x.value), 1.1283791670955126 * exp(-(x.value * x.value)));
  }

  friend FUSEDOPS_HOST_DEVICE Dual normal_cdf(const Dual& x) {
    return x.through(normal_cdf(x.value), normal_pdf(x.value));
  }

  friend FUSEDOPS_HOST_DEVICE Dual normal_pdf(const Dual& x) {
    const R y = normal_pdf(x.value);
    return x.through(y, -(x.value * y));
  }

  friend FUSEDOPS_HOST_DEVICE Dual pow(const Dual& a, const Dual& b) {
    const R y = pow(a.value, b.value);
    const R by_a = where(b.value == 0, 0, b.value * pow(a.value, b.value - 1));
    const R by_b = where(a.value == 0 && b.value >= 0, 0, y * log(a.value));
    return {y, a.by[K].times(by_a).plus(b.by[K].times(by_b))...};
  }

  template <Plain P>
  friend FUSEDOPS_HOST_DEVICE Dual pow(const Dual& x, P exponent) {
    const double y = exponent;
    return x.through(pow(x.value, exponent), y == 0 ? R(0) : y * pow(x.value, y - 1));
  }
};

template <typename R, int... K>
Dual<R, K...> dual_of(std::integer_sequence<int, K...>);

template <typename R, int Count>
using DualOf = decltype(dual_of<R>(std::make_integer_sequence<int, Count>()));

}  // namespace fusedops::detail::elementwise

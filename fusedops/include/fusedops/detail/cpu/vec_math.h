// Elementary functions of Vec<float>, Vec<double> and their bundles, good to a few units in the last place.
//
// NaN gives NaN, and infinities give the function's limits. exp gives 0 rather than a subnormal number. The
// polynomials are Chebyshev fits, listed from the highest power down.
#pragma once

#include <fusedops/detail/cpu/bundle.h>

namespace fusedops::cpu {
namespace detail {

template <typename T>
struct MathConstants;

template <>
struct MathConstants<float> {
  static constexpr int kMantissaBits = 23;
  static constexpr int kExponentBias = 127;
  static constexpr float kExpLowest = -86.5f;
  static constexpr float kExpHighest = 89.0f;  // overflows
  static constexpr float kLn2High = 0.693359375f;
  static constexpr float kLn2Low = -2.12194440e-4f;
  // (e^r - 1 - r) / r^2 for |r| <= ln(2) / 2
  static constexpr float kExpSeries[] = {0.00139262034f, 0.00836319488f, 0.0416665545f, 0.166665769f, 0.5f};
  // Phi(-a) * e^(a^2 / 2) * (a + pivot), as a function of (a - pivot) / (a + pivot), until e^(-a^2 / 2) underflows
  static constexpr float kTailPivot = 3.0f;
  static constexpr float kTailSeries[] = {-0.00029800838f, -0.00094567661f, 0.00109129162f,
                                          0.006955823f,    -0.0104811575f,  -0.0472631688f,
                                          0.23001929f,     -0.509331887f,   0.729083669f};
};

template <>
struct MathConstants<double> {
  static constexpr int kMantissaBits = 52;
  static constexpr int kExponentBias = 1023;
  static constexpr double kExpLowest = -707.5;
  static constexpr double kExpHighest = 710.0;
  static constexpr double kLn2High = 0.693145751953125;
  static constexpr double kLn2Low = 1.4286068203094173e-6;
  static constexpr double kExpSeries[] = {2.0914707069612353e-9,
                                          2.510524515390137e-8,
                                          2.7557273594799413e-7,
                                          2.7557255332554409e-6,
                                          2.4801587325585839e-5,
                                          0.00019841269874873975,
                                          0.0013888888888883737,
                                          0.0083333333333261199,
                                          0.04166666666666667,
                                          0.16666666666666671,
                                          0.5};
  static constexpr double kTailPivot = 5.0;
  static constexpr double kTailSeries[] = {
      2.2486889890442998e-9,  7.7041107483180304e-9,   -1.0605042840364412e-8, -6.6844273711061598e-8,
      4.3627882448083998e-8,  4.3458825115133333e-7,   -3.3731747699167796e-7, -2.7703793804672554e-6,
      3.9810647172275244e-6,  1.6681708401484379e-5,   -4.9762808992687749e-5, -5.9375862046299469e-5,
      0.00054489905293102513, -0.00079786937643634722, -0.0029933767678439088, 0.020795066797796166,
      -0.069118638706565812,  0.16502036617048603,     -0.31353315667129443,   0.49530561596997448,
      -0.66538250289005681,   0.76919304975006296};
};

template <typename V, typename T, int Count>
FUSEDOPS_INLINE V polynomial(const V& x, const T (&coefficients)[Count]) {
  V sum = fma(broadcast(coefficients[0]), x, broadcast(coefficients[1]));
  FUSEDOPS_UNROLL
  for (int index = 2; index < Count; ++index) {
    sum = fma(sum, x, broadcast(coefficients[index]));
  }
  return sum;
}

// e^x = 2^n * (1 + fraction). It holds 2^(n - 1), which is finite for every finite result.
template <typename V>
struct ExpParts {
  V half_power;
  V fraction;
};

// x must lie in kExpLowest .. kExpHighest, or be NaN.
template <typename V>
FUSEDOPS_INLINE ExpParts<V> split_exp(V x) {
  using T = Element<V>;
  using C = MathConstants<T>;
  using Bits = Vec<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  // Adding this rounds to an integer n, and leaves the biased exponent of 2^(n - 1) in the low bits.
  constexpr T kShifter = T(1.5) * T(int64_t{1} << C::kMantissaBits) + (C::kExponentBias - 1);
  const V shifted = fma(x, broadcast(T(1.4426950408889634)), broadcast(kShifter));
  const V n = shifted - kShifter;
  const V r = fma(n, broadcast(-C::kLn2Low), fma(n, broadcast(-C::kLn2High), x));
  const auto as_exponent = [](Vec<T> v) { return bit_cast<Vec<T>>(bit_cast<Bits>(v) << C::kMantissaBits); };
  return {zip(as_exponent, shifted), fma(r * r, polynomial(r, C::kExpSeries), r)};
}

}  // namespace detail

// x must be at most kExpHighest.
template <typename V>
FUSEDOPS_INLINE V exp_bounded(V x) {
  using T = Element<V>;
  constexpr T kLowest = detail::MathConstants<T>::kExpLowest;
  const auto [half_power, fraction] = detail::split_exp(zip([](Vec<T> v) { return max(broadcast(kLowest), v); }, x));
  const V result = half_power * fma(fraction, broadcast(T(2)), broadcast(T(2)));
  return zip([&](Vec<T> v, Vec<T> power) { return v < kLowest ? Vec<T>{} : power; }, x, result);
}

template <typename V, typename T = Element<V>>
FUSEDOPS_INLINE V exp(V x) {
  constexpr T kHighest = detail::MathConstants<T>::kExpHighest;
  return exp_bounded(zip([](Vec<T> v) { return min(broadcast(kHighest), v); }, x));
}

template <typename V, typename T = Element<V>>
FUSEDOPS_INLINE V sigmoid(V x) {
  using C = detail::MathConstants<T>;
  // The power at the lower bound vanishes beside 1, so it need not be made zero.
  const auto bounded = [](Vec<T> v) { return max(broadcast(C::kExpLowest), min(broadcast(C::kExpHighest), -v)); };
  const auto [half_power, fraction] = detail::split_exp(zip(bounded, x));
  return T(1) / fma(half_power, fma(fraction, broadcast(T(2)), broadcast(T(2))), broadcast(T(1)));
}

// From e^(2|x|) - 1, formed without cancellation, so that small arguments keep their relative accuracy.
template <typename V, typename T = Element<V>>
FUSEDOPS_INLINE V tanh(V x) {
  constexpr T kSaturated = 20;  // tanh rounds to 1 from here on, in double too
  const V magnitude = zip([](Vec<T> v) { return min(broadcast(kSaturated), abs(v)); }, x);
  const auto [half_power, fraction] = detail::split_exp(magnitude + magnitude);
  const V half_expm1 = fma(half_power, fraction, half_power - T(0.5));
  return zip([](Vec<T> v, Vec<T> result) { return v < T(0) ? -result : result; }, x, half_expm1 / (half_expm1 + T(1)));
}

template <typename V>
struct Normal {
  V cdf;  // (1 + erf(x / sqrt(2))) / 2
  V pdf;
};

// The standard normal distribution and density, which share their exponential.
template <typename V>
FUSEDOPS_INLINE Normal<V> standard_normal(V x) {
  using T = Element<V>;
  using C = detail::MathConstants<T>;
  const V gaussian = exp_bounded(x * x * T(-0.5));
  const V reciprocal = T(1) / zip([](Vec<T> v) { return abs(v) + C::kTailPivot; }, x);
  const V mapped = fma(reciprocal, broadcast(-2 * C::kTailPivot), broadcast(T(1)));
  const V tail = gaussian * reciprocal * detail::polynomial(mapped, C::kTailSeries);
  const V cdf = zip([](Vec<T> v, Vec<T> lower) { return v < T(0) ? lower : T(1) - lower; }, x, tail);
  return {cdf, gaussian * T(0.3989422804014327)};
}

}  // namespace fusedops::cpu

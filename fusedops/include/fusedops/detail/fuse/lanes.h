// The values that generated loops compute with, and the primitives that the toolkit's vectors lack.
//
// Reals, integers and truths have the same number of lanes, so an Ints<float> is two registers wide. In memory a truth
// is a real that is 0 or 1.
#pragma once

#include <fusedops/detail/elementwise/vector_lanes.h>

#include <cmath>
#include <limits>
#include <numbers>

namespace fusedops::fuse {

using cpu::broadcast;
using cpu::kLanes;

template <typename T>
using Reals = cpu::Vec<T>;
template <typename T>
using Truths = cpu::IntVec<T>;
template <typename T>
using Maths = ::fusedops::detail::elementwise::Lanes<Reals<T>>;

// A struct, since gcc compares vectors that are wider than a register one lane at a time.
template <typename T>
struct Ints {
  using Part = cpu::Vec<int64_t>;
  static constexpr int kParts = sizeof(int64_t) / sizeof(T);
  Part parts[kParts];

  FUSEDOPS_INLINE int64_t operator[](int lane) const { return parts[lane / kLanes<int64_t>][lane % kLanes<int64_t>]; }
};

// Lane for lane, between a register of T's width and Ints or doubles.
template <typename Element, typename T>
using Widened = typename cpu::VectorOf<Element, kLanes<T> * sizeof(Element)>::type;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

template <typename T, typename Function>
FUSEDOPS_INLINE Ints<T> by_part(Function function, const Ints<T>& a, const Ints<T>& b) {
  Ints<T> result;
  FUSEDOPS_UNROLL
  for (int part = 0; part < Ints<T>::kParts; ++part) {
    result.parts[part] = function(a.parts[part], b.parts[part]);
  }
  return result;
}

template <typename T>
FUSEDOPS_INLINE Ints<T> ints(int64_t value) {
  return by_part([=](auto, auto) { return cpu::broadcast(value); }, Ints<T>{}, Ints<T>{});
}

template <typename T, typename V>
FUSEDOPS_INLINE Ints<T> to_ints(V values) {
  return __builtin_bit_cast(Ints<T>, __builtin_convertvector(values, Widened<int64_t, T>));
}

template <typename V, typename T>
FUSEDOPS_INLINE V from_ints(const Ints<T>& values) {
  return __builtin_convertvector(__builtin_bit_cast(Widened<int64_t, T>, values), V);
}

// Unsigned, so that overflow wraps as torch's does.
#define FUSEDOPS_DETAIL_ARITHMETIC(op)                                                                                \
  template <typename T>                                                                                               \
  FUSEDOPS_INLINE Ints<T> operator op(const Ints<T>& a, const Ints<T>& b) {                                           \
    using Bits = cpu::Vec<uint64_t>;                                                                                  \
    return by_part([](auto x, auto y) { return (decltype(x))(cpu::bit_cast<Bits>(x) op cpu::bit_cast<Bits>(y)); }, a, \
                   b);                                                                                                \
  }
FUSEDOPS_DETAIL_ARITHMETIC(+)
FUSEDOPS_DETAIL_ARITHMETIC(-)
FUSEDOPS_DETAIL_ARITHMETIC(*)
FUSEDOPS_DETAIL_ARITHMETIC(&)
FUSEDOPS_DETAIL_ARITHMETIC(|)
FUSEDOPS_DETAIL_ARITHMETIC(^)
#undef FUSEDOPS_DETAIL_ARITHMETIC

#define FUSEDOPS_DETAIL_COMPARISON(op)                                                 \
  template <typename T>                                                                \
  FUSEDOPS_INLINE Truths<T> operator op(const Ints<T>& a, const Ints<T>& b) {          \
    return from_ints<Truths<T>>(by_part([](auto x, auto y) { return x op y; }, a, b)); \
  }
FUSEDOPS_DETAIL_COMPARISON(<)
FUSEDOPS_DETAIL_COMPARISON(<=)
FUSEDOPS_DETAIL_COMPARISON(==)
FUSEDOPS_DETAIL_COMPARISON(!=)
#undef FUSEDOPS_DETAIL_COMPARISON

template <typename T>
FUSEDOPS_INLINE Ints<T> operator-(const Ints<T>& a) {
  return Ints<T>{} - a;
}

// first, first + 1, ...
template <typename T>
FUSEDOPS_INLINE Ints<T> count_from(int64_t first) {
  return ints<T>(first) + to_ints<T>(cpu::lane_indices<T>());
}

template <typename Mask, typename V>
FUSEDOPS_INLINE V where(Mask condition, V a, V b) {
  return condition ? a : b;
}

template <typename Mask, typename T>
FUSEDOPS_INLINE Ints<T> where(Mask condition, Ints<T> a, Ints<T> b) {
  return b ^ ((a ^ b) & to_ints<T>(condition));
}

// A NaN on either side is the result.
template <typename V>
FUSEDOPS_INLINE V maximum(V a, V b) {
  return where((b < a) | (a != a), a, b);
}

template <typename V>
FUSEDOPS_INLINE V minimum(V a, V b) {
  return where((a < b) | (a != a), a, b);
}

template <typename V>
FUSEDOPS_INLINE V exponential(V x) {
#ifdef FUSEDOPS_BACKEND_AVX512
  if constexpr (std::is_same_v<V, Reals<float>>) {  // scalef overflows and underflows by itself, which saves a third
    using C = cpu::detail::MathConstants<float>;
    const V bounded =
        _mm512_maskz_min_ps(0xFFFF, broadcast(200.0f), _mm512_maskz_max_ps(0xFFFF, broadcast(-200.0f), x));
    const V n = cpu::fma(bounded, broadcast(1.44269504f), broadcast(0x1.8p23f)) - 0x1.8p23f;
    const V r = cpu::fma(n, broadcast(-C::kLn2Low), cpu::fma(n, broadcast(-C::kLn2High), bounded));
    const V slope = cpu::fma(cpu::detail::polynomial(r, C::kExpSeries), r, broadcast(1.0f));
    return _mm512_maskz_scalef_ps(0xFFFF, cpu::fma(slope, r, broadcast(1.0f)), n);
  }
#endif
  return cpu::exp(x);
}

// libmvec's logarithm is a call, which spills every register, and is slow on the zeros that fill a last vector.
// With x = 2^k * (1 + f) and s = f / (2 + f): log(1 + f) = 2 * atanh(s), for |s| < 0.172.
// Bases 2 and 10 scale only that small part, so they are whole at their powers, as floor(log2(x)) needs.
template <int Base = 0, typename V, typename T = cpu::Element<V>>
FUSEDOPS_INLINE V logarithm(V x) {
  using C = cpu::detail::MathConstants<T>;
  using Limits = std::numeric_limits<T>;
  using Bits = Truths<T>;
  constexpr T kUnit = T(int64_t{1} << C::kMantissaBits);
  const Bits is_subnormal = x < Limits::min();
  const Bits bits = cpu::bit_cast<Bits>(is_subnormal ? x * kUnit : x);
  const Bits power = (bits - cpu::bit_cast<Bits>(broadcast(T(0.7071067811865476)))) >> C::kMantissaBits;
  const V f = cpu::bit_cast<V>(bits - (power << C::kMantissaBits)) - T(1);
  const V k = __builtin_convertvector(power - (is_subnormal & C::kMantissaBits), V);
  const V s = f / (f + T(2));
  V series = {};
  FUSEDOPS_UNROLL
  for (int term = sizeof(T) == 4 ? 4 : 10; term > 0; --term) {
    series = cpu::fma(series, s * s, broadcast(T(2) / (2 * term + 1)));
  }
  const V tail = cpu::fma(series, s * s, -f);  // 2 * s is f - s * f
  V result;
  if constexpr (Base == 2) {
    result = cpu::fma(cpu::fma(s, tail, f), broadcast(T(std::numbers::log2e)), k);
  } else if constexpr (Base == 10) {
    constexpr T kHigh = 0x1.344p-2, kLow = 4.6050389811952137e-6;  // of log10(2); k * kHigh is exact
    result =
        cpu::fma(k, broadcast(kHigh), cpu::fma(cpu::fma(s, tail, f), broadcast(T(std::numbers::log10e)), k * kLow));
  } else {
    result = cpu::fma(k, broadcast(C::kLn2High), f + cpu::fma(s, tail, k * C::kLn2Low));
  }
  const V special = x == T(0) ? broadcast(-Limits::infinity()) : x < T(0) ? broadcast(Limits::quiet_NaN()) : x;
  return (x > T(0)) & (x < Limits::infinity()) ? result : special;
}

// The second term restores what 1 + x rounds away.
template <typename V, typename T = cpu::Element<V>>
FUSEDOPS_INLINE V log_of_one_plus(V x) {
  const V sum = x + T(1);
  const V rough = logarithm(sum);
  return (sum > T(0)) & (sum < T(1e18)) ? rough + (x - (sum - T(1))) / sum : rough;
}

// Python's `//`, which torch's follows. A divisor of 0 must not trap: it fills a last vector, or the call will raise.
inline int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0 || b == -1) {
    return b == 0 ? 0 : int64_t(-uint64_t(a));
  }
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Python's too: 1 // 0.1 is 9, though 1 / 0.1 rounds to 10.
inline double floor_divide_reals(double a, double b) {
  const double rest = std::fmod(a, b);
  return std::round((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

template <typename T>
[[gnu::noinline]] Ints<T> floor_divide(Ints<T> a, Ints<T> b) {
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    a.parts[lane / kLanes<int64_t>][lane % kLanes<int64_t>] = floor_divide(a[lane], b[lane]);
  }
  return a;
}

// For the rarer functions of the C library.
template <typename Function, typename V, typename... Rest>
[[gnu::noinline]] V by_lane(Function function, V x, Rest... rest) {
  for (int lane = 0; lane < kLanes<cpu::Element<V>>; ++lane) {
    x[lane] = function(x[lane], rest[lane]...);
  }
  return x;
}

// What a cast to the narrower type S leaves of each lane.
template <typename S, typename V>
FUSEDOPS_INLINE V rounded(V x) {
  if constexpr (sizeof(S) == 4) {
    return __builtin_convertvector(__builtin_convertvector(x, Widened<float, cpu::Element<V>>), V);
  } else if constexpr (sizeof(x[0]) == 4) {
    return cpu::rounded_to<S>(x);
  } else {
    return by_lane([](double lane) { return cpu::rounded_to<S>(cpu::broadcast(float(lane)))[0]; }, x);
  }
}

// Loads and stores take the count of for_each_group, and T tells how many lanes integers have.
template <typename T, typename Count>
FUSEDOPS_INLINE Reals<T> load(const T* source, Count count) {
  return cpu::load(source, count);
}

template <typename T, typename Count>
FUSEDOPS_INLINE Ints<T> load(const int64_t* source, Count count) {
  Ints<T> values = {};
  std::memcpy(&values, source, count * sizeof(int64_t));
  return values;
}

template <typename T, typename Count>
FUSEDOPS_INLINE void store(T* target, Reals<T> values, Count count) {
  cpu::store(target, values, count);
}

template <typename T, typename Count>
FUSEDOPS_INLINE void store(int64_t* target, const Ints<T>& values, Count count) {
  std::memcpy(target, &values, count * sizeof(int64_t));
}

}  // namespace fusedops::fuse

// The vector type that every CPU kernel is written over: Vec<float> and Vec<double>, as wide as the back end allows.
//
// It is the compiler's own vector extension, so arithmetic (also with a scalar of the element type), comparisons,
// `mask ? a : b` and v[lane] are built in, and Vec<T>{} is zero. This file adds what the extension lacks.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(FUSEDOPS_BACKEND_AVX512) || defined(FUSEDOPS_BACKEND_AVX2)
#include <immintrin.h>
#endif

#include <fusedops/detail/shared/dtype.h>

#define FUSEDOPS_INLINE inline __attribute__((always_inline))
// For loops over an array of vectors, which stays in registers only if they are unrolled.
#ifdef __CUDACC__
#define FUSEDOPS_UNROLL  // nvcc only parses CPU code that shares a file with a Map or a Scan
#else
#define FUSEDOPS_UNROLL _Pragma("GCC unroll 32")
#endif

namespace fusedops::cpu {

#if defined(FUSEDOPS_BACKEND_AVX512)
inline constexpr int kVectorBytes = 64;
inline constexpr int kVectorRegisters = 32;
#elif defined(FUSEDOPS_BACKEND_AVX2)
inline constexpr int kVectorBytes = 32;
inline constexpr int kVectorRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorRegisters = 16;
#endif

template <typename T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};

template <typename T>
using Vec = typename VectorOf<T, kVectorBytes>::type;

// A variable template that differs between back ends must be static: gcc exports an inline one in spite of
// -fvisibility=hidden, and every library in the process would then read the first one's value.
template <typename T>
static constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;

// Signed integer lanes of the same width as T: what a comparison of two Vec<T> gives.
template <typename T>
using IntVec = decltype(Vec<T>{} < Vec<T>{});

template <typename To, typename From>
FUSEDOPS_INLINE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

template <typename T, typename = std::enable_if_t<std::is_arithmetic_v<T>>>
FUSEDOPS_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};  // x - 0 is x for every x, so this folds away; x + 0 is not, for x = -0
}

// 0, 1, 2, ...
template <typename T>
FUSEDOPS_INLINE IntVec<T> lane_indices() {
  IntVec<T> indices{};
  FUSEDOPS_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    indices[lane] = lane;
  }
  return indices;
}

// The first `count` lanes of v, and `rest` in the others.
template <typename V>
FUSEDOPS_INLINE V first_lanes(V v, int count, V rest = V{}) {
  return lane_indices<Element<V>>() < count ? v : rest;
}

// a * b + c, rounded once where the back end can.
FUSEDOPS_INLINE Vec<float> fma(Vec<float> a, Vec<float> b, Vec<float> c) {
#if defined(FUSEDOPS_BACKEND_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(FUSEDOPS_BACKEND_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

FUSEDOPS_INLINE Vec<double> fma(Vec<double> a, Vec<double> b, Vec<double> c) {
#if defined(FUSEDOPS_BACKEND_AVX512)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(FUSEDOPS_BACKEND_AVX2)
  return _mm256_fmadd_pd(a, b, c);
#else
  return a * b + c;
#endif
}

// If either lane is NaN, max and min give b's: put the value whose NaN must survive second.
// Beside a constant, gcc turns the plain expression into a comparison and a blend.
template <typename V>
FUSEDOPS_INLINE V max(V a, V b) {
#if defined(FUSEDOPS_BACKEND_AVX2)
  if constexpr (std::is_same_v<V, Vec<float>>) {
    return _mm256_max_ps(a, b);
  }
#endif
  return a > b ? a : b;
}

template <typename V>
FUSEDOPS_INLINE V min(V a, V b) {
#if defined(FUSEDOPS_BACKEND_AVX2)
  if constexpr (std::is_same_v<V, Vec<float>>) {
    return _mm256_min_ps(a, b);
  }
#endif
  return a < b ? a : b;
}

template <typename V, typename T = Element<V>>
FUSEDOPS_INLINE V abs(V v) {
  using Bits = IntVec<T>;
  return bit_cast<V>(bit_cast<Bits>(v) & ~bit_cast<Bits>(-V{}));
}

template <typename V, typename T = Element<V>>
FUSEDOPS_INLINE V sqrt(V v) {
#if defined(FUSEDOPS_BACKEND_AVX512)
  if constexpr (sizeof(T) == 4) {
    return _mm512_maskz_sqrt_ps(0xFFFF, v);
  } else {
    return _mm512_maskz_sqrt_pd(0xFF, v);
  }
#elif defined(FUSEDOPS_BACKEND_AVX2)
  if constexpr (sizeof(T) == 4) {
    return _mm256_sqrt_ps(v);
  } else {
    return _mm256_sqrt_pd(v);
  }
#else
  FUSEDOPS_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    v[lane] = sizeof(T) == 4 ? __builtin_sqrtf(v[lane]) : __builtin_sqrt(v[lane]);
  }
  return v;
#endif
}

namespace detail {

// Views a and b as runs of Run lanes. Half 0 interleaves their even runs, and half 1 their odd runs.
template <int Run, int Half, typename V, int... Lane>
FUSEDOPS_INLINE V interleave_lanes(V a, V b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, ((Lane & Run ? Lane - Run + sizeof...(Lane) : Lane) + Half * Run)...);
}

}  // namespace detail

template <int Run, int Half, typename V>
FUSEDOPS_INLINE V interleave(V a, V b) {
  return detail::interleave_lanes<Run, Half>(a, b, std::make_integer_sequence<int, kLanes<Element<V>>>{});
}

// Combines the lanes whose indices are equal modulo Width, leaving the results in the first Width lanes.
template <int Width, int Run = 0, typename V, typename Combine>
FUSEDOPS_INLINE V fold_lanes(V v, Combine combine) {
  constexpr int kRun = Run ? Run : Width;
  if constexpr (kRun < kLanes<Element<V>>) {
    return fold_lanes<Width, 2 * kRun>(combine(v, interleave<kRun, 1>(v, v)), combine);
  } else {
    return v;
  }
}

template <typename V>
FUSEDOPS_INLINE Element<V> reduce_sum(V v) {
  return fold_lanes<1>(v, [](V a, V b) { return a + b; })[0];
}

// May lose a NaN.
template <typename V>
FUSEDOPS_INLINE Element<V> reduce_max(V v) {
  return fold_lanes<1>(v, [](V a, V b) { return max(a, b); })[0];
}

// Transposes a square of kLanes vectors. With fewer, each run of Count lanes is a square of its own.
template <int Run = 1, typename V, int Count>
FUSEDOPS_INLINE void transpose(V (&rows)[Count]) {
  if constexpr (Run < Count) {
    FUSEDOPS_UNROLL
    for (int row = 0; row < Count; ++row) {
      if (!(row & Run)) {
        const V even = interleave<Run, 0>(rows[row], rows[row + Run]);
        rows[row + Run] = interleave<Run, 1>(rows[row], rows[row + Run]);
        rows[row] = even;
      }
    }
    transpose<2 * Run>(rows);
  }
}

}  // namespace fusedops::cpu

// Loads and stores of whole and partial vectors, at any alignment.
//
// bfloat16 and float16 widen to Vec<float> on load, and round to nearest even on store. A partial access takes a count
// from 0 to kLanes and touches no memory past it; a partial load zeroes the other lanes.
#pragma once

#include <fusedops/detail/cpu/vec.h>

namespace fusedops::cpu {

// The count of a whole vector, known at compile time.
template <typename T>
using Whole = std::integral_constant<int, kLanes<T>>;

namespace detail {

using HalfBits = VectorOf<uint16_t, kVectorBytes / 2>::type;
using FloatBits = Vec<uint32_t>;

// gcc 12 splits __builtin_convertvector of a wide vector in two, hence the intrinsics.
FUSEDOPS_INLINE FloatBits extend(HalfBits bits) {
#if defined(FUSEDOPS_BACKEND_AVX512)
  return bit_cast<FloatBits>(_mm512_maskz_cvtepu16_epi32(0xFFFF, bit_cast<__m256i>(bits)));
#elif defined(FUSEDOPS_BACKEND_AVX2)
  return bit_cast<FloatBits>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(bits)));
#else
  return __builtin_convertvector(bits, FloatBits);
#endif
}

// Every lane must fit in 16 bits.
FUSEDOPS_INLINE HalfBits shorten(FloatBits bits) {
#if defined(FUSEDOPS_BACKEND_AVX512)
  return bit_cast<HalfBits>(_mm512_maskz_cvtepi32_epi16(0xFFFF, bit_cast<__m512i>(bits)));
#elif defined(FUSEDOPS_BACKEND_AVX2)
  const __m256i wide = bit_cast<__m256i>(bits);
  return bit_cast<HalfBits>(_mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
#else
  return __builtin_convertvector(bits, HalfBits);
#endif
}

FUSEDOPS_INLINE Vec<float> widen(HalfBits bits, BFloat16) { return bit_cast<Vec<float>>(extend(bits) << 16); }

FUSEDOPS_INLINE HalfBits narrow(Vec<float> v, BFloat16) {
  const FloatBits bits = bit_cast<FloatBits>(v);
  const FloatBits rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return shorten(v == v ? rounded : FloatBits{} + 0x7FC0);
}

FUSEDOPS_INLINE Vec<float> widen(HalfBits bits, Float16) {
#if defined(FUSEDOPS_BACKEND_AVX512)
  return _mm512_maskz_cvtph_ps(0xFFFF, bit_cast<__m256i>(bits));
#elif defined(FUSEDOPS_BACKEND_AVX2)
  return _mm256_cvtph_ps(bit_cast<__m128i>(bits));
#else
  const FloatBits wide = extend(bits);
  const IntVec<float> magnitude = bit_cast<IntVec<float>>(wide & 0x7FFF);
  const FloatBits shifted = (wide & 0x7FFF) << 13;
  const FloatBits normal = magnitude >= 0x7C00 ? shifted | 0x7F800000 : shifted + ((127 - 15) << 23);
  const FloatBits subnormal = bit_cast<FloatBits>(__builtin_convertvector(magnitude, Vec<float>) * 0x1p-24f);
  return bit_cast<Vec<float>>((magnitude < 0x400 ? subnormal : normal) | ((wide & 0x8000) << 16));
#endif
}

FUSEDOPS_INLINE HalfBits narrow(Vec<float> v, Float16) {
#if defined(FUSEDOPS_BACKEND_AVX512)
  return bit_cast<HalfBits>(_mm512_maskz_cvtps_ph(0xFFFF, v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
#elif defined(FUSEDOPS_BACKEND_AVX2)
  return bit_cast<HalfBits>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
#else
  const Vec<float> magnitude = min(broadcast(65536.0f), abs(v));  // 65536 becomes infinity
  const FloatBits bits = bit_cast<FloatBits>(magnitude);
  const FloatBits normal = (bits - ((127 - 15) << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13;
  // The last place of 0.5f is 2^-24, the spacing of float16's subnormals, so the addition does the rounding.
  const FloatBits subnormal = bit_cast<FloatBits>(magnitude + 0.5f) & 0x7FF;
  const FloatBits finite = magnitude < 0x1p-14f ? subnormal : normal;
  return shorten((v == v ? finite : FloatBits{} + 0x7E00) | ((bit_cast<FloatBits>(v) >> 16) & 0x8000));
#endif
}

// A vector of S as it lies in memory.
template <typename S>
using Stored = std::conditional_t<sizeof(S) == 2, HalfBits, Vec<Acc<S>>>;

template <typename S>
FUSEDOPS_INLINE Vec<Acc<S>> from_stored(Stored<S> stored) {
  if constexpr (sizeof(StorageOf<S>) == 2) {
    return widen(stored, StorageOf<S>{});
  } else {
    return stored;
  }
}

template <typename S>
FUSEDOPS_INLINE Stored<S> to_stored(Vec<Acc<S>> v) {
  if constexpr (sizeof(StorageOf<S>) == 2) {
    return narrow(v, StorageOf<S>{});
  } else {
    return v;
  }
}

template <typename S>
FUSEDOPS_INLINE Stored<S> read_first(const S* source, int count) {
#if defined(FUSEDOPS_BACKEND_AVX512)
  const unsigned mask = (1u << count) - 1;
  if constexpr (sizeof(S) == 2) {
    return bit_cast<HalfBits>(_mm256_maskz_loadu_epi16(mask, source));
  } else if constexpr (sizeof(S) == 4) {
    return _mm512_maskz_loadu_ps(mask, source);
  } else {
    return _mm512_maskz_loadu_pd(mask, source);
  }
#else
#if defined(FUSEDOPS_BACKEND_AVX2)
  if constexpr (sizeof(S) > 2) {
    const __m256i mask = bit_cast<__m256i>(lane_indices<S>() < count);
    return bit_cast<Stored<S>>(_mm256_maskload_ps(reinterpret_cast<const float*>(source), mask));
  }
#endif
  Stored<S> stored{};
  std::memcpy(&stored, source, count * sizeof(S));
  return stored;
#endif
}

template <typename S>
FUSEDOPS_INLINE void write_first(S* target, Stored<S> stored, int count) {
#if defined(FUSEDOPS_BACKEND_AVX512)
  const unsigned mask = (1u << count) - 1;
  if constexpr (sizeof(S) == 2) {
    _mm256_mask_storeu_epi16(target, mask, bit_cast<__m256i>(stored));
  } else if constexpr (sizeof(S) == 4) {
    _mm512_mask_storeu_ps(target, mask, stored);
  } else {
    _mm512_mask_storeu_pd(target, mask, stored);
  }
#else
#if defined(FUSEDOPS_BACKEND_AVX2)
  if constexpr (sizeof(S) > 2) {
    if (count == kLanes<S>) {  // a masked store takes AMD's cores a dozen cycles
      return _mm256_storeu_ps(reinterpret_cast<float*>(target), bit_cast<__m256>(stored));
    }
    const __m256i mask = bit_cast<__m256i>(lane_indices<S>() < count);
    return _mm256_maskstore_ps(reinterpret_cast<float*>(target), mask, bit_cast<__m256>(stored));
  }
#endif
  std::memcpy(target, &stored, count * sizeof(S));
#endif
}

}  // namespace detail

template <typename S>
FUSEDOPS_INLINE Vec<Acc<S>> load(const S* source, Whole<Acc<S>> = {}) {
  detail::Stored<S> stored;
  std::memcpy(&stored, source, sizeof(stored));
  return detail::from_stored<S>(stored);
}

template <typename S>
FUSEDOPS_INLINE Vec<Acc<S>> load(const S* source, int count) {
  return detail::from_stored<S>(detail::read_first(source, count));
}

template <typename S>
FUSEDOPS_INLINE void store(S* target, Vec<Acc<S>> v, Whole<Acc<S>> = {}) {
  const detail::Stored<S> stored = detail::to_stored<S>(v);
  std::memcpy(static_cast<void*>(target), &stored, sizeof(stored));
}

template <typename S>
FUSEDOPS_INLINE void store(S* target, Vec<Acc<S>> v, int count) {
  detail::write_first(target, detail::to_stored<S>(v), count);
}

// What a load would return after a store as S.
template <typename S>
FUSEDOPS_INLINE Vec<Acc<S>> rounded_to(Vec<Acc<S>> v) {
  return detail::from_stored<S>(detail::to_stored<S>(v));
}

// One element, for the rare strided access.
template <typename S>
FUSEDOPS_INLINE Acc<S> load_scalar(const S* source) {
  if constexpr (sizeof(S) == 2) {
    return detail::widen(detail::HalfBits{} + cpu::bit_cast<uint16_t>(*source), StorageOf<S>{})[0];
  } else {
    return *source;
  }
}

template <typename S>
FUSEDOPS_INLINE void store_scalar(S* target, Acc<S> value) {
  if constexpr (sizeof(S) == 2) {
    *target = bit_cast<S>(uint16_t(detail::narrow(broadcast(value), StorageOf<S>{})[0]));
  } else {
    *target = value;
  }
}

template <typename V>
FUSEDOPS_INLINE V first_lanes(V v, Whole<Element<V>>, V = V{}) {
  return v;
}

// Covers 0 .. size with body(index, count), where count is Whole<T> but for a last, partial vector. A generic lambda
// that hands `count` on to load, store and first_lanes thus has no masking in its main loop.
template <typename T, typename Body>
FUSEDOPS_INLINE void for_each_vector(int64_t size, Body body) {
  int64_t index = 0;
  for (; index + kLanes<T> <= size; index += kLanes<T>) {
    body(index, Whole<T>{});
  }
  if (index < size) {
    body(index, int(size - index));
  }
}

}  // namespace fusedops::cpu

// bfloat16 operands for AVX512-BF16, whose one instruction multiplies and adds two steps of a product's depth.
//
// A Pair holds those two steps, and takes the place of one float in the micro-kernel's operands. An odd depth is padded
// with a zero. Products are exact, and sums are float32.
#pragma once

#include <fusedops/detail/cpu/vec_memory.h>
#include <fusedops/detail/shared/matrix.h>

namespace fusedops::cpu {

struct Pair {
  BFloat16 even;
  BFloat16 odd;
};

// How many steps of the depth an operand's element holds.
template <typename P>
inline constexpr int kSteps = std::is_same_v<P, Pair> ? 2 : 1;

// Whether this back end has the functions below for sums of T.
template <typename T>
static constexpr bool kCompilesPairs = kVectorBytes == 64 && std::is_same_v<T, float>;

// AMD's cores run the instruction as often as a float32 FMA. Intel's get their bfloat16 speed from AMX.
inline bool multiplies_pairs(DType dtype) {
#ifdef FUSEDOPS_BACKEND_AVX512
  return dtype == DType::kBFloat16 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// In both of these, the source is bfloat16 with any strides, or float32 with contiguous rows, which is rounded.

// Pairs the columns of a left operand: (row, step) goes to target[row * stride + step]. Whole vectors are written.
FUSEDOPS_PART(pack) void pair_columns(const Matrix& source, Pair* target, int64_t stride);

// Pairs the rows of a right operand, in RightOperand's layout with these strides. Whole vectors are written.
FUSEDOPS_PART(pack) void pair_rows(const Matrix& source, Pair* target, int64_t depth_stride, int64_t panel_stride);

// Rounds the contiguous rows of a float32 matrix, with the conversion that comes with the instruction.
FUSEDOPS_PART(pack) void round_rows(const Matrix& source, BFloat16* target, int64_t stride);

struct PairVec {
  Vec<uint32_t> bits;
};

// Pairs rows 2 * step and 2 * step + 1 of a matrix with contiguous rows, from `col` on.
template <typename S, typename Count>
FUSEDOPS_INLINE PairVec load_across(const Matrix& source, int64_t step, int64_t col, Count count);

#ifdef FUSEDOPS_BACKEND_AVX512
FUSEDOPS_INLINE PairVec load(const Pair* source) { return {bit_cast<Vec<uint32_t>>(_mm512_loadu_si512(source))}; }

FUSEDOPS_INLINE void store(Pair* target, PairVec v) { _mm512_storeu_si512(target, bit_cast<__m512i>(v.bits)); }

FUSEDOPS_INLINE PairVec broadcast(const Pair& pair) { return {broadcast(bit_cast<uint32_t>(pair))}; }

FUSEDOPS_INLINE Vec<float> fma(PairVec a, PairVec b, Vec<float> c) {
  return _mm512_dpbf16_ps(c, bit_cast<__m512bh>(a.bits), bit_cast<__m512bh>(b.bits));
}

// Pairs `count` neighbours, at most two vectors' worth.
FUSEDOPS_INLINE PairVec load_along(const BFloat16* source, int count) {
  return {bit_cast<Vec<uint32_t>>(_mm512_maskz_loadu_epi16((uint64_t(1) << count) - 1, source))};
}

template <typename S, typename Count>
FUSEDOPS_INLINE PairVec load_across(const Matrix& source, int64_t step, int64_t col, Count count) {
  const S* const first = static_cast<const S*>(source.data) + 2 * step * source.row_stride + col;
  const Vec<float> even = load(first, count);
  const Vec<float> odd = 2 * step + 1 < source.rows ? load(first + source.row_stride, count) : Vec<float>{};
  if constexpr (std::is_same_v<S, BFloat16>) {
    return {bit_cast<Vec<uint32_t>>(even) >> 16 | bit_cast<Vec<uint32_t>>(odd)};
  } else {
    // The conversion leaves the even row in the low half of the vector, and the odd row in the high half.
    const IntVec<float> order = lane_indices<float>() * 0x10001 + (kLanes<float> << 16);
    const __m512i halves = bit_cast<__m512i>(_mm512_cvtne2ps_pbh(odd, even));
    return {bit_cast<Vec<uint32_t>>(_mm512_permutexvar_epi16(bit_cast<__m512i>(order), halves))};
  }
}
#endif

}  // namespace fusedops::cpu

// The blocks of scores that both passes work on.
//
// Vector lanes run across keys, so a bias and its gradient are read as they lie and the head width can be anything.
#pragma once

#include <limits>

#include <fusedops/detail/cpu/pack.h>
#include <fusedops/detail/cpu/scratch.h>
#include <fusedops/detail/cpu/threads.h>
#include <fusedops/detail/cpu/vec_math.h>

#include "ops/attention/kernels.h"

namespace fusedops::attention {

using namespace cpu;

// A block of float scores is 32 KiB, about the L1 cache; the keys and values of a head stream past it from L2.
inline constexpr int64_t kQueryBlock = 32;
inline constexpr int64_t kKeyBlock = 256;
// A tile of scores fills half the registers, leaving the rest to the exponential in its epilogue.
inline constexpr int kScoreRows = 4;

template <typename T>
inline constexpr T kHidden = -std::numeric_limits<T>::infinity();

// Whether each row is exactly half a vector of T, as in the commonest narrow head. Such rows are copied with plain half
// loads and stores: masked ones are slower, and reach into the next cache line.
template <typename T>
bool has_half_rows(const Matrix& matrix) {
  return matrix.dtype == kDTypeOf<T> && matrix.col_stride == 1 && matrix.cols == kLanes<T> / 2;
}

template <typename T>
void copy_block(const Matrix source, const Matrix target) {
  if (!has_half_rows<T>(source) || !has_half_rows<T>(target)) {
    return copy_matrix(source, target);
  }
  for (int64_t row = 0; row < source.rows; ++row) {
    std::memcpy(target.at<T>(row), source.at<T>(row), kVectorBytes / 2);
  }
}

// A row-major array in scratch memory. Its user clears it first, and the zeros pad whatever is copied into it.
template <typename T>
class Buffer {
 public:
  Buffer(int64_t rows, int64_t stride) : stride(stride), size_(checked_product({rows, stride})), memory_(size_) {}

  T* operator[](int64_t row) const { return memory_.data() + row * stride; }
  void clear() const { std::fill_n(memory_.data(), size_, T(0)); }
  Matrix matrix(int64_t rows, int64_t cols) const { return Matrix::of(memory_.data(), rows, cols, stride); }
  void fill_from(const Matrix& source) const { copy_block<T>(source, matrix(source.rows, source.cols)); }
  void copy_to(const Matrix& target) const { copy_block<T>(matrix(target.rows, target.cols), target); }

  const int64_t stride;

 private:
  const int64_t size_;
  const Scratch<T> memory_;
};

template <typename... Buffers>
void clear_all(const Buffers&... buffers) {
  (buffers.clear(), ...);
}

// Some rows of an array, from some column on.
template <typename T>
struct Rows {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
};

// An odd number of vectors, so that the rows of a block spread over the cache's sets.
template <typename T>
int64_t key_stride(int64_t keys) {
  return (ceil_div(keys, kLanes<T>) | 1) * kLanes<T>;
}

// A head of half a vector or less is narrow: two of its rows share a vector.
template <typename T>
bool is_narrow(const Attention& attention) {
  return 2 * std::max(attention.width(), attention.value_width()) <= kLanes<T> && !attention.dropout.drops();
}

// Of a block of [queries, width].
template <typename T>
int64_t width_stride(const Attention& attention, int64_t width) {
  return is_narrow<T>(attention) ? kLanes<T> / 2 : round_up(width, kLanes<T>);
}

// e^x for x <= 0. Its relative error grows as |x| units in the last place, which the rounding of x costs anyway.
template <typename V>
FUSEDOPS_INLINE V softmax_exp(V x) {
#ifdef FUSEDOPS_BACKEND_AVX512
  if constexpr (std::is_same_v<Element<V>, float>) {
    // 2^f for 0 <= f < 1. The two instructions split off and restore floor(power), and take -inf to 0.
    static constexpr float kSeries[] = {0.00186713052f, 0.00901702885f, 0.0557999127f,
                                        0.240164444f,   0.693151295f,   1.0f};
    const V power = x * 1.44269504f;
    const auto split = [](Vec<float> v) -> Vec<float> {
      return _mm512_maskz_reduce_ps(0xFFFF, v, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    };
    const auto restore = [](Vec<float> v, Vec<float> by) -> Vec<float> {
      return _mm512_maskz_scalef_ps(0xFFFF, v, by);
    };
    return zip(restore, cpu::detail::polynomial(zip(split, power), kSeries), power);
  }
#endif
  return exp_bounded(x);
}

// Lane i of the result combines the lanes of vectors[i], for kLanes vectors. With a smaller Count, each run of
// Count lanes holds a part of that result.
template <int Count = 0, typename V, typename Combine>
FUSEDOPS_INLINE V reduce_each(const V* vectors, Combine combine) {
  constexpr int kHalf = (Count ? Count : kLanes<Element<V>>) / 2;
  if constexpr (kHalf == 0) {
    return *vectors;
  } else {
    const V first = reduce_each<kHalf>(vectors, combine);
    const V second = reduce_each<kHalf>(vectors + kHalf, combine);
    return combine(interleave<kHalf, 0>(first, second), interleave<kHalf, 1>(first, second));
  }
}

template <typename V, int Count>
FUSEDOPS_INLINE V sum_parts(const Bundle<V, Count>& bundle) {
  return fold_parts(bundle, [](V a, V b) { return a + b; });
}

template <typename V>
FUSEDOPS_INLINE V sum_each(const V* vectors) {
  return reduce_each(vectors, [](V a, V b) { return a + b; });
}

// Multiplies each of the first rows of a block of [queries, C] by factor(row).
template <typename T, typename Factor>
FUSEDOPS_INLINE void scale_rows(const Buffer<T>& block, int64_t rows, Factor factor) {
  const int64_t stride = block.stride;
  if (stride < kLanes<T>) {
    for (int64_t row = 0; row < rows; row += 2) {
      const Vec<T> factors =
          first_lanes(broadcast<T>(factor(row)), kLanes<T> / 2, broadcast<T>(factor(std::min(row + 1, rows - 1))));
      store(block[row], load(block[row]) * factors);
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    T* const values = block[row];
    const T scale = factor(row);
    for (int64_t col = 0; col < stride; col += kLanes<T>) {
      store(values + col, load(values + col) * scale);
    }
  }
}

}  // namespace fusedops::attention

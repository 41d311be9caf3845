// What the row kernels share. A thread works on a group of 8 neighbouring columns: one call of the dropout
// generator, and one 16-byte access in a half type.
#pragma once

#include <fusedops/detail/shared/dropout.h>
#include <fusedops/detail/cuda/matrix.cuh>

namespace fusedops::cuda {

constexpr int kGroup = kDrawsPerGroup;

template <class A>
__device__ __forceinline__ void multiply(A (&values)[kGroup], const A (&factors)[kGroup]) {
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    values[i] *= factors[i];
  }
}

// Reads the seed on the device, so that each replay of a CUDA graph draws new masks.
template <class A>
class Dropper {
 public:
  __device__ __forceinline__ explicit Dropper(const Dropout& dropout)
      : random_(dropout.seed != nullptr),
        seed_(random_ ? *dropout.seed : 0),
        bits_(dropout.bits),
        cols_(dropout.cols),
        first_row_(dropout.first_row),
        threshold_(dropout.threshold),
        scale_(static_cast<A>(dropout.scale)) {}

  // What dropout multiplies the group at (row, col) by.
  __device__ __forceinline__ void factors(A (&values)[kGroup], int64_t row, int64_t col) const {
    if (bits_) {
      const uint32_t kept = stored_bits(row, col);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        values[i] = kept >> i & 1 ? scale_ : A{0};
      }
      return;
    }
    DrawGroup draws = {};
    if (random_) {
      draws = dropout_draws(seed_, first_row_ + row, static_cast<uint64_t>(col) / kGroup);
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      values[i] = !random_ || draws[i] >= threshold_ ? scale_ : A{0};
    }
  }

 private:
  // A group lies in one byte or two. Nothing past the end of its row is read.
  __device__ __forceinline__ uint32_t stored_bits(int64_t row, int64_t col) const {
    const uint64_t first = (first_row_ + row) * cols_ + col;
    const uint32_t low = col < cols_ ? bits_[first / 8] : 0;
    const uint32_t high = first % 8 != 0 && col + 8 - int(first % 8) < cols_ ? bits_[first / 8 + 1] : 0;
    return (high << 8 | low) >> first % 8;
  }

  bool random_;
  uint64_t seed_;
  const uint8_t* bits_;
  int64_t cols_;
  int64_t first_row_;
  uint32_t threshold_;
  A scale_;
};

// The shape of the sums that `blocks` blocks leave, a row each, for a second launch to add up. Unlike atomics, that
// gives the same bits every time. Rows are padded to whole groups, which keeps them aligned.
inline Matrix partial_sums(const Matrix& like, int64_t blocks) {
  return {nullptr, acc_dtype(like.dtype), blocks, like.cols, round_up(like.cols, kGroup)};
}

inline size_t bytes_of(const Matrix& matrix) { return matrix.rows * matrix.row_stride * size_of(matrix.dtype); }

}  // namespace fusedops::cuda

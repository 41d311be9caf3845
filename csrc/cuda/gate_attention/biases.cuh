// From products to scores. Scores are in bits, s * log2(e), so that a weight is one subtraction and one exp2 away.
//
// Each pass first packs the biases, so that its kernels meet no dtype, stride, alignment or ragged edge:
//   - Those that are the same for every query are summed into one line for each row, with -inf past the last key.
//   - Each other one becomes patches of 16 x 16, in which a lane's 8 numbers lie together. They go straight from global
//     memory to registers. An axis that broadcasts is not expanded.
#pragma once

#include <cfloat>
#include <cmath>

#include "cuda/gate_attention/products.cuh"

namespace fusedops::gate_attention {

// Which side a fragment's rows stand for: queries in the forward, keys in the backward.
enum class Rows { kQueries, kKeys };

constexpr int kPatchSide = 16;
constexpr int kPatchShare = kPatchSide * kPatchSide / kWarpSize;

template <class A>
constexpr A kLargest = sizeof(A) == 8 ? A(DBL_MAX) : A(FLT_MAX);

// Here `biases` are the packed pair biases. Their dtype is the attention's or Acc, and their strides along queries and
// keys lead from patch to patch.
struct Scores : Attention {
  const void* key_bias;  // [rows, key_bias_heads, padded_keys] of Acc, in bits
  int key_bias_heads;
  int padded_keys;

  template <class A>
  __device__ __forceinline__ const A* key_bias_of(int row, int head) const {
    return static_cast<const A*>(key_bias) +
           int64_t{row * key_bias_heads + (key_bias_heads > 1 ? head : 0)} * padded_keys;
  }
};

int64_t packed_bytes(const Attention& attention, Rows rows);

// The pair biases are packed for a pass's first chunk, and stay in `memory` for the others.
Scores pack_biases(const Attention& attention, Rows rows, void* memory, void* stream);

// A warp's strips of the pair biases of one row and head. The first bias is fetched ahead, if its dtype is T.
template <class T, Rows Side, int Strips, int Cols>
class PairBiases {
 public:
  using A = Acc<T>;
  using Square = Fragment<A, Strips, Cols>;

  __device__ __forceinline__ PairBiases(const Scores& scores, int row, int head, int first_line)
      : scores_(scores),
        row_(row),
        head_(head),
        first_line_(first_line),
        leads_(scores.bias_count > 0 && scores.biases[0].dtype == kDTypeOf<T>) {
    unrolled<Strips>([&](int strip) { lead_[strip] = patches_of<T>(scores.biases[0], strip); });
  }

  // Starts the loads for the columns from `col` on.
  __device__ __forceinline__ void fetch(int col) {
    if (leads_) {
      for_each_patch([&](int strip, int patch) {
        fetched_[strip][patch] = load_packet<kPatchShare>(lead_[strip] + offset_of(scores_.biases[0], col, patch));
      });
    }
  }

  // Adds the biases of the columns that were last fetched.
  __device__ __forceinline__ void add_to(Square& square, int col) const {
    for_each_patch([&](int strip, int patch) { add_patch(square, strip, patch, fetched_[strip][patch]); });
#pragma unroll 1
    for (int index = leads_; index < scores_.bias_count; ++index) {
      const Bias& bias = scores_.biases[index];
      if (sizeof(T) == 2 && bias.dtype == kDTypeOf<T>) {
        add_bias<T>(square, bias, col);
      } else {
        add_bias<A>(square, bias, col);
      }
    }
  }

 private:
  static constexpr int kPatches = Cols / kPatchSide;
  static constexpr bool kByQuery = Side == Rows::kQueries;

  template <class Body>
  static __device__ __forceinline__ void for_each_patch(Body body) {
    unrolled<Strips * kPatches>([&](int index) { body(index / kPatches, index % kPatches); });
  }

  template <class S>
  static __device__ __forceinline__ void add_patch(Square& square, int strip, int patch,
                                                   const Packet<S, kPatchShare>& packet) {
    unrolled<kPatchShare>([&](int index) {
      A& score = square.values[strip][2 * patch + index / 4][index % 4];
      score = fma(packet[index], A(kLog2E), score);
    });
  }

  // A strip past the end reads the last one. Nothing that it computes is kept.
  template <class S>
  __device__ __forceinline__ const S* patches_of(const Bias& bias, int strip) const {
    const int line = min(first_line_ + kStripRows * strip, int(kByQuery ? scores_.queries : scores_.keys) - 1);
    return static_cast<const S*>(bias.data) + scores_.offset(bias.strides, row_, head_) +
           unsigned(line) / kPatchSide * (kByQuery ? bias.strides.query : bias.strides.key) +
           lane_index() * kPatchShare;
  }

  static __device__ __forceinline__ int64_t offset_of(const Bias& bias, int col, int patch) {
    return (unsigned(col) / kPatchSide + patch) * (kByQuery ? bias.strides.key : bias.strides.query);
  }

  template <class S>
  __device__ __forceinline__ void add_bias(Square& square, const Bias& bias, int col) const {
    unrolled<Strips>([&](int strip) {
      const S* const patches = patches_of<S>(bias, strip);
      unrolled<kPatches>([&](int patch) {
        add_patch(square, strip, patch, load_packet<kPatchShare>(patches + offset_of(bias, col, patch)));
      });
    });
  }

  const Scores& scores_;
  const int row_;
  const int head_;
  const int first_line_;
  const bool leads_;
  const T* lead_[Strips];
  Packet<T, kPatchShare> fetched_[Strips][kPatches] = {};
};

// 1 / sqrt(C)
template <class A>
__device__ __forceinline__ A scale_of(const Attention& attention) {
  return A(1) / sqrt(A(attention.width));
}

}  // namespace fusedops::gate_attention

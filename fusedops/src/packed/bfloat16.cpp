// bfloat16 weights. A word is a Pair, and an odd row ends in a zero.
#include "tiles.h"

namespace fusedops::cpu {
namespace {

// Widens each half of a word.
struct SplitPairTile : FloatTile {
  static constexpr int kWordBytes = sizeof(Pair);
  static constexpr int kWordInputs = 2;
  static constexpr int kParts = 2;

  static int prepare(const Matrix& row, float* room, Term* terms) {
    room[round_up(row.cols, 2) - 1] = 0;
    copy_matrix(row, Matrix::of(room, 1, row.cols, row.cols));
    terms[0] = {room};
    return 1;
  }

  static FUSEDOPS_INLINE Sum weights(const char* words, int part) {
    const auto bits = bit_cast<Vec<uint32_t>>(load(reinterpret_cast<const float*>(words)));
    return bit_cast<Sum>(part == 0 ? bits << 16 : bits & 0xFFFF0000);
  }
};

#ifdef FUSEDOPS_BACKEND_AVX512
// For a bfloat16 input, with AVX512-BF16.
struct WholePairTile : FloatTile {
  using Left = Pair;
  static constexpr int kWordBytes = sizeof(Pair);
  static constexpr int kWordInputs = 2;
  static constexpr int kParts = 1;

  static int prepare(const Matrix& row, Pair* room, Term* terms) {
    const bool in_place = row.col_stride == 1 && row.cols % 2 == 0;
    if (!in_place) {
      pair_columns(row, room, 0);
    }
    terms[0] = {in_place ? row.data : room};
    return 1;
  }

  static FUSEDOPS_INLINE PairVec weights(const char* words, int) { return load(reinterpret_cast<const Pair*>(words)); }

  static FUSEDOPS_INLINE Sum multiply_add(const Pair& left, PairVec weights, Sum sum) {
    return fma(broadcast(left), weights, sum);
  }
};
#endif

void pack_pairs(const float* row, int64_t inputs, void* words) {
  BFloat16* const halves = static_cast<BFloat16*>(words);
  halves[round_up(inputs, 2) - 1] = {};
  store_row(row, inputs, halves);
}

void unpack_pairs(const void* words, int64_t inputs, float* row) {
  copy_matrix(Matrix::of(static_cast<const BFloat16*>(words), 1, inputs, inputs), Matrix::of(row, 1, inputs, inputs));
}

void multiply_pairs(const PackedProduct& product) {
#ifdef FUSEDOPS_BACKEND_AVX512
  if (multiplies_pairs(product.a.dtype)) {
    return multiply_in_tiles<WholePairTile>(product);
  }
#endif
  multiply_in_tiles<SplitPairTile>(product);
}

}  // namespace

const WeightFormat kBFloat16Weights = {"bfloat16", DType::kFloat32, [](int64_t inputs) { return ceil_div(inputs, 2); },
                                       pack_pairs, unpack_pairs,    multiply_pairs};

}  // namespace fusedops::cpu

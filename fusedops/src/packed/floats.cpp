// float32 and float16 weights. A word is one weight.
#include "tiles.h"

namespace fusedops::cpu {
namespace {

template <typename S>
struct OneWeightTile : FloatTile {
  static constexpr int kWordBytes = sizeof(S);
  static constexpr int kWordInputs = 1;
  static constexpr int kParts = 1;

  static int prepare(const Matrix& row, float* room, Term* terms) {
    const bool in_place = row.dtype == DType::kFloat32 && row.col_stride == 1;
    if (!in_place) {
      copy_matrix(row, Matrix::of(room, 1, row.cols, row.cols));
    }
    terms[0] = {in_place ? row.data : room};
    return 1;
  }

  static FUSEDOPS_INLINE Sum weights(const char* words, int) { return load(reinterpret_cast<const S*>(words)); }
};

template <typename S>
constexpr WeightFormat one_weight_format(const char* name) {
  return {name,
          kDTypeOf<S>,
          [](int64_t inputs) { return inputs; },
          [](const float* row, int64_t inputs, void* words) { store_row(row, inputs, static_cast<S*>(words)); },
          [](const void* words, int64_t inputs, float* row) {
            copy_matrix(Matrix::of(static_cast<const S*>(words), 1, inputs, inputs),
                        Matrix::of(row, 1, inputs, inputs));
          },
          multiply_in_tiles<OneWeightTile<S>>};
}

}  // namespace

const WeightFormat kFloat32Weights = one_weight_format<float>("float32");
const WeightFormat kFloat16Weights = one_weight_format<Float16>("float16");

}  // namespace fusedops::cpu

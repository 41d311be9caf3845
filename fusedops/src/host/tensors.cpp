#include <fusedops/detail/host/tensors.h>

#include <algorithm>

namespace fusedops {

namespace {

struct DTypeInfo {
  ScalarType scalar_type;
  const char* name;
};

// In the order of DType.
constexpr DTypeInfo kDTypes[] = {{ScalarType::Double, "float64"},
                                 {ScalarType::Float, "float32"},
                                 {ScalarType::BFloat16, "bfloat16"},
                                 {ScalarType::Half, "float16"}};

}  // namespace

DType dtype_of(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  const auto* found =
      std::find_if(std::begin(kDTypes), std::end(kDTypes), [&](auto& info) { return info.scalar_type == type; });
  STD_TORCH_CHECK(found != std::end(kDTypes), "expected float64, float32, bfloat16 or float16, got ",
                  torch::headeronly::toString(type));
  return DType(found - kDTypes);
}

ScalarType scalar_type_of(DType dtype) { return kDTypes[int(dtype)].scalar_type; }

const char* name_of(DType dtype) { return kDTypes[int(dtype)].name; }

Matrix matrix_of(const Tensor& tensor) {
  if (!tensor.defined()) {
    return {};
  }
  const Sizes sizes = tensor.sizes();
  Matrix matrix = {tensor.data_ptr(), dtype_of(tensor), 1, sizes.empty() ? 1 : sizes.back()};
  for (size_t dim = 0; dim + 1 < sizes.size(); ++dim) {
    matrix.rows *= sizes[dim];
  }
  matrix.row_stride = matrix.cols;
  if (sizes.size() > 2) {
    STD_TORCH_CHECK(tensor.is_contiguous(), "a tensor of more than two dimensions must be contiguous here");
    return matrix;
  }
  // The stride of a dimension of size 1 is arbitrary, and must not hide that the matrix is contiguous.
  if (matrix.cols > 1) {
    matrix.col_stride = tensor.strides().back();
  }
  if (matrix.rows > 1) {
    matrix.row_stride = tensor.strides().front();
  }
  return matrix;
}

Matrix matrix_of(const std::optional<Tensor>& tensor) { return tensor ? matrix_of(*tensor) : Matrix{}; }

}  // namespace fusedops

#include <fusedops/detail/host/tensors.h>

#include <algorithm>
#include <vector>

#ifndef FUSEDOPS_BACKEND_CUDA
#include <fusedops/detail/cpu/scratch.h>
#endif

namespace fusedops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

namespace {

struct DTypeInfo {
  ScalarType scalar_type;
  const char* name;
  int32_t (*shim_code)();
};

// In the order of DType.
constexpr DTypeInfo kDTypes[] = {{ScalarType::Double, "float64", aoti_torch_dtype_float64},
                                 {ScalarType::Float, "float32", aoti_torch_dtype_float32},
                                 {ScalarType::BFloat16, "bfloat16", aoti_torch_dtype_bfloat16},
                                 {ScalarType::Half, "float16", aoti_torch_dtype_float16}};

}  // namespace

// An at::Tensor, which a handle points to, and a c10::Device.
struct TorchTensor {
  TorchTensor(const TorchTensor&);  // not trivial, which decides how it is returned
  void* impl;
};

struct TorchDevice {
  int8_t type;
  int8_t index;
};

// at::empty_strided. The stable interface swallows torch's exceptions, and callers that catch torch.OutOfMemoryError
// need that one itself. So an allocation that has failed is tried once more through this. Its name spells out its
// parameters: in a torch that changes them it is null.
#define FUSEDOPS_EMPTY_STRIDED                                                                                      \
  "_ZN2at4_ops13empty_strided4callEN3c108ArrayRefINS2_6SymIntEEES5_St8optionalINS2_10ScalarTypeEES6_INS2_6LayoutEE" \
  "S6_INS2_6DeviceEES6_IbE"
[[gnu::weak,
  gnu::visibility("default")]] TorchTensor empty_or_throw(Sizes sizes, Sizes strides, std::optional<ScalarType>,
                                                          std::optional<int8_t> layout, std::optional<TorchDevice>,
                                                          std::optional<bool> pinned) asm(FUSEDOPS_EMPTY_STRIDED);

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

Tensor allocate(const Tensor& like, Sizes sizes, DType dtype, Sizes strides) {
  std::vector<int64_t> contiguous;
  if (strides.empty()) {
    contiguous.assign(sizes.size(), 1);
    for (size_t dim = sizes.size(); dim > 1; --dim) {
      contiguous[dim - 2] = contiguous[dim - 1] * std::max<int64_t>(sizes[dim - 1], 1);
    }
    strides = contiguous;
  }
  int32_t device_type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  AtenTensorHandle handle = nullptr;
  const AOTITorchError error =
      aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), kDTypes[int(dtype)].shim_code(), device_type,
                               like.get_device_index(), &handle);
  if (error != AOTI_TORCH_SUCCESS) {
    STD_TORCH_CHECK(&empty_or_throw != nullptr, "torch could not allocate a ", name_of(dtype), " tensor");
    const TorchDevice device = {int8_t(device_type), int8_t(like.get_device_index())};
    handle = reinterpret_cast<AtenTensorHandle>(
        new TorchTensor(empty_or_throw(sizes, strides, scalar_type_of(dtype), {}, device, {})));
  }
  Tensor tensor(handle);
#ifndef FUSEDOPS_BACKEND_CUDA
  cpu::prefer_huge_pages(tensor.data_ptr(), tensor.numel() * size_of(dtype));
#endif
  return tensor;
}

}  // namespace fusedops

// Between torch's tensors and the views that kernels take, on either device.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

#include <fusedops/detail/shared/matrix.h>

namespace fusedops {

using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

// Throws unless the tensor has one of the four floating-point dtypes.
FUSEDOPS_PART(host) DType dtype_of(const torch::stable::Tensor& tensor);

FUSEDOPS_PART(host) torch::headeronly::ScalarType scalar_type_of(DType dtype);

// As Python spells it: "float32".
FUSEDOPS_PART(host) const char* name_of(DType dtype);

// A 2-D or 1-D tensor with any strides, or a contiguous [..., cols] as [rows, cols]. An undefined or absent tensor
// gives an absent matrix; so may an empty one, though with the right sizes.
FUSEDOPS_PART(host) Matrix matrix_of(const torch::stable::Tensor& tensor);
FUSEDOPS_PART(host) Matrix matrix_of(const std::optional<torch::stable::Tensor>& tensor);

// An uninitialised tensor on the device of `like`, contiguous unless strides are given. On the CPU a large one is
// backed by huge pages.
FUSEDOPS_PART(host)
torch::stable::Tensor allocate(const torch::stable::Tensor& like, Sizes sizes, DType dtype, Sizes strides = {});

// Uninitialised memory on the device of `like`.
class Buffer {
 public:
  Buffer(const torch::stable::Tensor& like, int64_t bytes) {
    if (bytes > 0) {
      tensor_ = allocate(like, {ceil_div(bytes, sizeof(float))}, DType::kFloat32);
    }
  }

  char* data() const { return tensor_ ? static_cast<char*>(tensor_->data_ptr()) : nullptr; }

 private:
  std::optional<torch::stable::Tensor> tensor_;
};

}  // namespace fusedops

// Between torch's tensors and the views that kernels take, on either device.
#pragma once

#include <optional>

#include <fusedops/detail/allocate.h>
#include <fusedops/detail/shared/matrix.h>

namespace fusedops {

using OptionalTensor = std::optional<Tensor>;

// Throws unless the tensor has one of the four floating-point dtypes.
FUSEDOPS_PART(host) DType dtype_of(const Tensor& tensor);

FUSEDOPS_PART(host) ScalarType scalar_type_of(DType dtype);

// As Python spells it: "float32".
FUSEDOPS_PART(host) const char* name_of(DType dtype);

// A 2-D or 1-D tensor with any strides, or a contiguous [..., cols] as [rows, cols]. An undefined or absent tensor
// gives an absent matrix; so may an empty one, though with the right sizes.
FUSEDOPS_PART(host) Matrix matrix_of(const Tensor& tensor);
FUSEDOPS_PART(host) Matrix matrix_of(const std::optional<Tensor>& tensor);

inline Tensor allocate(const Tensor& like, Sizes sizes, DType dtype, Sizes strides = {}) {
  return allocate(like, sizes, scalar_type_of(dtype), strides);
}

// A table of int64 in host memory, where kernels on the device of `like` can read it. On the CPU that is itself.
FUSEDOPS_PART(host) Tensor table_on_device(const Tensor& like, const Tensor& table);

// Uninitialised memory on the device of `like`. It may be freed once a kernel is queued on the current stream.
class Buffer {
 public:
  Buffer(const Tensor& like, int64_t bytes) {
    if (bytes != 0) {
      tensor_ = allocate(like, {ceil_div(checked_product({bytes}), sizeof(float))}, DType::kFloat32);
    }
  }

  char* data() const { return tensor_ ? static_cast<char*>(tensor_->data_ptr()) : nullptr; }

 private:
  std::optional<Tensor> tensor_;
};

}  // namespace fusedops

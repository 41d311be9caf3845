// Tensors for a kernel's results.
#pragma once

#include <fusedops/detail/cpu/huge_pages.h>
#include <fusedops/detail/support.h>

namespace fusedops {

using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;

namespace detail {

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
#define FUSEDOPS_DETAIL_EMPTY_STRIDED                                                                               \
  "_ZN2at4_ops13empty_strided4callEN3c108ArrayRefINS2_6SymIntEEES5_St8optionalINS2_10ScalarTypeEES6_INS2_6LayoutEE" \
  "S6_INS2_6DeviceEES6_IbE"
[[gnu::weak, gnu::visibility("default")]] TorchTensor empty_or_throw(
    Sizes sizes, Sizes strides, std::optional<ScalarType>, std::optional<int8_t> layout, std::optional<TorchDevice>,
    std::optional<bool> pinned) asm(FUSEDOPS_DETAIL_EMPTY_STRIDED);

}  // namespace detail

// An uninitialised tensor on the device of `like`, contiguous unless strides are given. If memory runs out, the caller
// gets torch's own error. On the CPU a large one is backed by huge pages.
inline Tensor allocate(const Tensor& like, Sizes sizes, ScalarType dtype, Sizes strides = {}) {
  std::vector<int64_t> contiguous;
  if (strides.empty()) {
    contiguous.assign(sizes.size(), 1);
    for (size_t dim = sizes.size(); dim > 1; --dim) {
      // torch refuses sizes whose product overflows.
      contiguous[dim - 2] = int64_t(uint64_t(contiguous[dim - 1]) * (sizes[dim - 1] > 1 ? sizes[dim - 1] : 1));
    }
    strides = contiguous;
  }
  STD_TORCH_CHECK(strides.size() == sizes.size(), "allocate needs one stride for each size");
  int32_t device_type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  const int32_t dtype_code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), dtype_code, device_type,
                               like.get_device_index(), &handle) != AOTI_TORCH_SUCCESS) {
    STD_TORCH_CHECK(&detail::empty_or_throw != nullptr, "torch could not allocate a tensor");
    const detail::TorchDevice device = {int8_t(device_type), int8_t(like.get_device_index())};
    handle = reinterpret_cast<AtenTensorHandle>(
        new detail::TorchTensor(detail::empty_or_throw(sizes, strides, dtype, {}, device, {})));
  }
  Tensor tensor(handle);
  if (device_type == aoti_torch_device_type_cpu()) {
    detail::prefer_huge_pages(tensor.data_ptr(), tensor.numel() * aoti_torch_dtype_element_size(dtype_code));
  }
  return tensor;
}

inline Tensor allocate(const Tensor& like, Sizes sizes) { return allocate(like, sizes, like.scalar_type()); }

inline Tensor allocate(const Tensor& like) { return allocate(like, like.sizes()); }

}  // namespace fusedops

// torch's channels_last layouts: the second of four or five dimensions lies innermost.
#pragma once

#include <fusedops/detail/allocate.h>

namespace fusedops {

inline std::vector<int64_t> channels_last_strides(Sizes sizes) {
  STD_TORCH_CHECK(sizes.size() == 4 || sizes.size() == 5, "channels_last needs 4 or 5 dimensions");
  std::vector<int64_t> strides(sizes.size(), 1);
  uint64_t stride = sizes[1];  // torch refuses sizes whose product overflows
  for (size_t dim = sizes.size() - 1; dim > 1; --dim) {
    strides[dim] = int64_t(stride);
    stride *= sizes[dim];
  }
  strides[0] = int64_t(stride);
  return strides;
}

namespace detail {

inline bool lies_channels_last(const Tensor& tensor) {
  const std::vector<int64_t> strides = channels_last_strides(tensor.sizes());
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) != strides[dim]) {
      return false;
    }
  }
  return true;
}

}  // namespace detail

// False for a tensor that is contiguous too, as one with a single channel is.
inline bool is_channels_last(const Tensor& tensor) {
  return (tensor.dim() == 4 || tensor.dim() == 5) && !tensor.is_contiguous() && detail::lies_channels_last(tensor);
}

namespace detail {

// Where `model` is channels_last, makes `output` so too, in fresh memory if `copy` is set. Otherwise returns false.
inline bool as_channels_last(const Tensor& model, Tensor& output, bool copy) {
  if (output.dim() != model.dim() || !is_channels_last(model)) {
    return false;
  }
  if (copy || !lies_channels_last(output)) {
    Tensor fresh = allocate(output, output.sizes(), output.scalar_type(), channels_last_strides(output.sizes()));
    output = torch::stable::copy_(fresh, output);
  }
  return true;
}

}  // namespace detail
}  // namespace fusedops

#include <fusedops/detail/host/arguments.h>

#include <fusedops/detail/match.h>
#include <fusedops/detail/shared/sizes.h>

namespace fusedops {

Activation checked_activation(const std::string& name) {
  constexpr std::pair<const char*, Activation> kNames[] = {{"relu", Activation::kRelu},
                                                           {"gelu", Activation::kGelu},
                                                           {"gelu_tanh", Activation::kGeluTanh},
                                                           {"silu", Activation::kSilu}};
  for (const auto& [known, activation] : kNames) {
    if (name == known) {
      return activation;
    }
  }
  throw std::runtime_error("`activation` must be 'relu', 'gelu', 'gelu_tanh' or 'silu', got '" + name + "'");
}

DType checked_dtype(const char* name, const Tensor& tensor, DType dtype) {
  const ScalarType given = tensor.scalar_type();
  const bool half = acc_dtype(dtype) != dtype;
  STD_TORCH_CHECK(given == scalar_type_of(dtype) || (half && given == ScalarType::Float), "`", name, "` must be ",
                  name_of(dtype), half ? " or float32" : "", ", got ", detail::dtype_name(given));
  return dtype_of(tensor);
}

Matrix checked_parameter(const char* name, const OptionalTensor& tensor, DType dtype) {
  if (tensor) {
    checked_dtype(name, *tensor, dtype);
  }
  return matrix_of(tensor);
}

LayerNorm checked_norm(const std::string& name, bool enabled, const OptionalTensor& scale, const OptionalTensor& shift,
                       double epsilon, DType dtype) {
  STD_TORCH_CHECK(enabled || !(scale || shift), "`", name, "_scale` and `", name, "_bias` must be None, as `", name,
                  "` is False");
  STD_TORCH_CHECK(!enabled || epsilon >= 0, "`", name, "_epsilon` must not be negative, got ", epsilon);
  return {enabled, checked_parameter((name + "_scale").c_str(), scale, dtype),
          checked_parameter((name + "_bias").c_str(), shift, dtype), epsilon};
}

std::vector<Dropout> checked_dropouts(const OptionalTensor& seed, std::initializer_list<DropoutOptions> all) {
  const bool is_stored = seed && seed->scalar_type() == ScalarType::Byte;
  const auto mask_bytes = [](const DropoutOptions& each) {
    return each.rate > 0 ? ceil_div(checked_product({each.rows, each.cols}), 8) : 0;
  };
  int64_t bytes = 0;
  for (const DropoutOptions& each : all) {
    STD_TORCH_CHECK(each.rate >= 0 && each.rate <= 1, "`", each.rate_name, "` must be between 0 and 1, got ",
                    each.rate);
    STD_TORCH_CHECK(each.rate == 0 || seed, "`seed` must be given when `", each.rate_name, "` is positive, got None");
    bytes += mask_bytes(each);
  }
  if (seed) {
    const int64_t count = int64_t(all.size());
    const bool fits =
        is_stored ? seed->dim() == 1 && seed->numel() == bytes
                  : seed->scalar_type() == ScalarType::Long && seed->dim() == (count > 1) && seed->numel() == count;
    STD_TORCH_CHECK(fits, "`seed` must be int64 of shape [", count > 1 ? std::to_string(count) : "",
                    "], or a mask in uint8 of shape [", bytes, "], got ", detail::dtype_name(seed->scalar_type()),
                    " of shape ", detail::Sizes::of(*seed).text());
  }
  std::vector<Dropout> dropouts;
  int64_t first_byte = 0;
  for (const DropoutOptions& each : all) {
    Dropout dropout = {nullptr, nullptr, each.cols, uint32_t(each.rate * kDrawRange + 0.5), each.scale};
    if (each.rate > 0 && is_stored) {
      dropout.bits = static_cast<const uint8_t*>(seed->const_data_ptr()) + first_byte;
    } else if (each.rate > 0) {
      dropout.seed = static_cast<const int64_t*>(seed->const_data_ptr()) + dropouts.size();
    }
    dropouts.push_back(dropout);
    first_byte += mask_bytes(each);
  }
  return dropouts;
}

OptionalTensor allocate_grad(bool needed, const OptionalTensor& input, bool zeroed) {
  if (!needed || !input) {
    return std::nullopt;
  }
  const bool transposed = input->dim() == 2 && !input->is_contiguous() && input->stride(0) == 1 && input->stride(1) > 1;
  Tensor grad = transposed ? allocate(*input, input->sizes(), dtype_of(*input), {1, input->size(0)})
                           : allocate(*input, input->sizes(), dtype_of(*input));
  return zeroed ? torch::stable::zero_(grad) : grad;
}

}  // namespace fusedops

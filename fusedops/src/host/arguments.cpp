#include <fusedops/detail/host/arguments.h>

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

Dropout checked_dropout(const char* rate_name, double rate, double scale, const OptionalTensor& seed, int index) {
  STD_TORCH_CHECK(rate >= 0 && rate <= 1, "`", rate_name, "` must be between 0 and 1, got ", rate);
  STD_TORCH_CHECK(rate == 0 || seed, "`seed` must be given when `", rate_name, "` is positive, got None");
  const int64_t* key = rate > 0 ? static_cast<const int64_t*>(seed->const_data_ptr()) + index : nullptr;
  return {key, uint32_t(rate * kDrawRange + 0.5), scale};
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

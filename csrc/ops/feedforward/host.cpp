#include "ops/feedforward/host.h"

#include <fusedops/detail/host/matmul.h>

#ifndef FUSEDOPS_BACKEND_CUDA
#include "cpu/feedforward/fused_mlp.h"
#endif

namespace fusedops::feedforward {
namespace {

bool is_empty(const Matrix& matrix) { return matrix.rows == 0 || matrix.cols == 0; }

template <typename Args>
void run_with_workspace(const Tensor& like, const Args& args, void (*kernel)(const Args&, void*, void*)) {
  const int64_t floats = ceil_div(workspace_bytes(args), sizeof(float));
  const OptionalTensor workspace =
      floats > 0 ? OptionalTensor(allocate(like, {floats}, DType::kFloat32)) : std::nullopt;
  kernel(args, workspace ? workspace->data_ptr() : nullptr, current_stream());
}

#ifndef FUSEDOPS_BACKEND_CUDA
// Whether the products are ours, and so can carry the elementwise work in their epilogues.
bool fuses(const Mlp& mlp) { return !is_empty(mlp.a) && !is_empty(mlp.w1) && !torch_is_faster(mlp.a, mlp.w1, mlp.a); }
#endif

}  // namespace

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

void run(const AddNormArgs& args) {
  if (!is_empty(args.input)) {
    add_norm(args, current_stream());
  }
}

void run(const Tensor& like, const AddNormGradArgs& args) {
  const bool wanted = args.grad_sum || args.grad_input || args.grad_bias || args.grad_scale || args.grad_shift;
  if (wanted && !is_empty(args.grad_out)) {
    run_with_workspace(like, args, add_norm_grad);
  }
}

void run(const Tensor& like, const Mlp& mlp, const Matrix& y) {
#ifndef FUSEDOPS_BACKEND_CUDA
  if (fuses(mlp)) {
    return fused_mlp(mlp, y);
  }
#endif
  const Tensor memory = allocate(like, {mlp.a.rows, mlp.w1.cols}, mlp.w1.dtype);
  const Matrix hidden = matrix_of(memory);
  const Matrix product = mlp.product ? mlp.product : hidden;
  matmul(like, mlp.a, mlp.w1, product, {false, mlp.bias1});
  if (!is_empty(hidden)) {
    activate({product, mlp.activation, mlp.dropout, hidden}, current_stream());
  }
  matmul(like, hidden, mlp.w2, y, {false, mlp.bias2});
}

void run(const Tensor& like, const Mlp& mlp, const MlpGrads& grads) {
#ifndef FUSEDOPS_BACKEND_CUDA
  if (grads.need_grad_product() && fuses(mlp)) {
    return fused_mlp_grad(mlp, grads);
  }
#endif
  const auto temporary = [&](bool needed) {
    return needed ? OptionalTensor(allocate(like, {mlp.product.rows, mlp.product.cols}, mlp.w1.dtype)) : std::nullopt;
  };
  const OptionalTensor hidden = temporary(bool(grads.grad_w2));
  const OptionalTensor grad_product = temporary(grads.need_grad_product());
  const ActivateArgs forward = {mlp.product, mlp.activation, mlp.dropout, matrix_of(hidden)};
  const Matrix grad = matrix_of(grad_product);
  if (grad) {
    matmul(like, grads.grad_y, mlp.w2.transposed(), grad);
    run_with_workspace(like, ActivateGradArgs{forward, grad, grads.grad_bias}, activate_grad);
  } else if (forward.hidden) {
    activate(forward, current_stream());
  }
  if (grads.grad_w2) {
    matmul(like, forward.hidden.transposed(), grads.grad_y, grads.grad_w2);
  }
  if (grads.grad_w1) {
    matmul(like, mlp.a.transposed(), grad, grads.grad_w1);
  }
  if (grads.grad_a) {
    matmul(like, grad, mlp.w1.transposed(), grads.grad_a, {grads.accumulate_a});
  }
}

}  // namespace fusedops::feedforward

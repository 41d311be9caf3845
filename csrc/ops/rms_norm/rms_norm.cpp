// out = input / sqrt(mean(input^2) + eps) * weight, over the last dimension, on either device.
#include <fusedops/extension.h>

#include <fusedops/detail/host/arguments.h>

#include "ops/rms_norm/kernels.h"

namespace fusedops::rms_norm {
namespace {

Norm checked_norm(const Tensor& input, const OptionalTensor& weight, double eps) {
  const Norm norm = {matrix_of(input), matrix_of(weight), eps};
  STD_TORCH_CHECK(!weight || acc_dtype(norm.weight.dtype) == acc_dtype(norm.input.dtype),
                  "`weight` must be float64 if `input` is, and only then, got ", name_of(norm.weight.dtype), " beside ",
                  name_of(norm.input.dtype));
  return norm;
}

Tensor forward(const Tensor& input, const OptionalTensor& weight, double eps) {
  const Norm norm = checked_norm(input, weight, eps);
  const Tensor out = allocate(input);
  if (input.numel() > 0) {
    normalize(norm, matrix_of(out), current_stream());
  }
  return out;
}

std::tuple<OptionalTensor, OptionalTensor> backward(const Tensor& input, const OptionalTensor& weight,
                                                    const Tensor& grad_out, double eps, Needs needs) {
  const Norm norm = checked_norm(input, weight, eps);
  const OptionalTensor grad_input = allocate_grad(needs[0], input);
  const OptionalTensor grad_weight = allocate_grad(needs[1], weight, input.numel() == 0);
  if (input.numel() > 0) {
    const NormGrads grads = {matrix_of(grad_out), matrix_of(grad_input), matrix_of(grad_weight)};
    const Buffer workspace(input, workspace_bytes(grads));
    normalize_grad(norm, grads, workspace.data(), current_stream());
  }
  return {grad_input, grad_weight};
}

}  // namespace

FUSEDOPS_OP(rms_norm)
    .Inputs({"input: [..., D]", Optional("weight: any[D]")})
    .Outputs({"out: [..., D]"})
    .Attrs({"eps: double = 1e-6"})
    .Batched()
    .FUSEDOPS_DEVICE<forward>();

FUSEDOPS_GRAD_OP(rms_norm)
    .Inputs({"input", "weight", Grad("out")})
    .Outputs({Optional(Grad("input")), Grad("weight")})
    .Attrs({"eps: double"})
    .FUSEDOPS_DEVICE<backward>();

}  // namespace fusedops::rms_norm

// out = input @ weight.T + bias on the toolkit's GEMM, for CPUs on which torch's BLAS is the slower.
#include <fusedops/extension.h>

#include <fusedops/detail/host/arguments.h>
#include <fusedops/detail/host/matmul.h>

namespace fusedops::linear {
namespace {

Tensor allocate_rows(const Tensor& like, int64_t width) {
  std::vector<int64_t> sizes = like.sizes().vec();
  sizes.back() = width;
  return allocate(like, sizes);
}

Tensor forward(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  const Tensor out = allocate_rows(input, weight.size(0));
  matmul(input, matrix_of(input), matrix_of(weight).transposed(), matrix_of(out), {false, matrix_of(bias)});
  return out;
}

OptionalTensor input_grad(bool needed, const Tensor& weight, const Tensor& grad_out) {
  if (!needed) {
    return std::nullopt;
  }
  const Tensor grad = allocate_rows(grad_out, weight.size(1));
  matmul(grad, matrix_of(grad_out), matrix_of(weight), matrix_of(grad));
  return grad;
}

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> backward(const Tensor& input, const Tensor& weight,
                                                                    const OptionalTensor& bias, const Tensor& grad_out,
                                                                    Needs needs) {
  const OptionalTensor grad_weight = allocate_grad(needs[1], weight);
  const OptionalTensor grad_bias = allocate_grad(needs[2], bias);
  if (grad_bias) {
    sum_rows(input, matrix_of(grad_out), matrix_of(grad_bias));
  }
  if (grad_weight) {
    matmul(input, matrix_of(grad_out).transposed(), matrix_of(input), matrix_of(grad_weight));
  }
  return {input_grad(needs[0], weight, grad_out), grad_weight, grad_bias};
}

Tensor frozen_backward(const Tensor& weight, const Tensor& grad_out) { return *input_grad(true, weight, grad_out); }

}  // namespace

FUSEDOPS_OP(linear)
    .Inputs({"input: [..., K]", "weight: [N, K]", Optional("bias: [N]")})
    .Outputs({"out: [..., N]"})
    .Strided({"weight"})
    .Batched()
    .Autocast("lower")
    .Cpu<forward>();

FUSEDOPS_GRAD_OP(linear)
    .Inputs({"input", "weight", "bias", Grad("out")})
    .Outputs({Optional(Grad("input")), Optional(Grad("weight")), Grad("bias")})
    .Cpu<backward>();

// For a weight and a bias that are constants. Like torch, it then does not keep the input.
FUSEDOPS_OP(frozen_linear)
    .Inputs({"input: [..., K]", "weight: [N, K]", Optional("bias: [N]")})
    .Outputs({"out: [..., N]"})
    .Strided({"weight"})
    .Batched()
    .Autocast("lower")
    .Cpu<forward>();

FUSEDOPS_GRAD_OP(frozen_linear).Inputs({"weight", Grad("out")}).Outputs({Grad("input")}).Cpu<frozen_backward>();

}  // namespace fusedops::linear

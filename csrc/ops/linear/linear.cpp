// out = input @ weight.T + bias on the toolkit's GEMM, for CPUs on which torch's BLAS is the slower.
#include <fusedops/extension.h>

#include <fusedops/detail/host/arguments.h>
#include <fusedops/detail/host/matmul.h>

namespace fusedops::linear {
namespace {

Tensor forward(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  std::vector<int64_t> sizes = input.sizes().vec();
  sizes.back() = weight.size(0);
  const Tensor out = allocate(input, sizes);
  matmul(input, matrix_of(input), matrix_of(weight).transposed(), matrix_of(out), {false, matrix_of(bias)});
  return out;
}

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> backward(const Tensor& input, const Tensor& weight,
                                                                    const OptionalTensor& bias, const Tensor& grad_out,
                                                                    Needs needs) {
  const OptionalTensor grad_input = allocate_grad(needs[0], input);
  const OptionalTensor grad_weight = allocate_grad(needs[1], weight);
  const OptionalTensor grad_bias = allocate_grad(needs[2], bias);
  if (grad_bias) {
    sum_rows(input, matrix_of(grad_out), matrix_of(grad_bias));
  }
  if (grad_weight) {
    matmul(input, matrix_of(grad_out).transposed(), matrix_of(input), matrix_of(grad_weight));
  }
  if (grad_input) {
    matmul(input, matrix_of(grad_out), matrix_of(weight), matrix_of(grad_input));
  }
  return {grad_input, grad_weight, grad_bias};
}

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

}  // namespace fusedops::linear

// out = input @ weight.T + bias. Its backward leaves out the rows that have no gradient.
#include <fusedops/extension.h>

#include <fusedops/detail/host/arguments.h>

#include "ops/linear/products.h"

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
  run(input, {matrix_of(grad_out), grad_weight ? matrix_of(input) : Matrix{}, matrix_of(weight), matrix_of(grad_input),
              matrix_of(grad_weight), matrix_of(grad_bias)});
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

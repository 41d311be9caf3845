// The cross-entropy of a linear layer's result, on either device.
//
// linear_cross_entropy keeps nothing, and its backward forms the logits again. linear_cross_entropy_step gives the
// gradients of the summed loss along with it, which saves that fourth product.
#include <fusedops/detail/host/arguments.h>
#include <fusedops/detail/host/structs.h>
#include <fusedops/extension.h>

#include "ops/cross_entropy/chunks.h"
#include "ops/cross_entropy/loss.h"

namespace fusedops::cross_entropy {
namespace {

struct HeadInputs {
  static constexpr int kFields = 5;
  const Tensor& input;
  const Tensor& linear_weight;
  const Tensor& target;
  const OptionalTensor& linear_bias;
  const OptionalTensor& weight;
};

struct HeadGrads {
  OptionalTensor input;
  OptionalTensor weight;
  OptionalTensor bias;
};

// Returns the loss. Without `grad_loss`, the gradients are those of its sum.
Tensor run_head(const HeadInputs& in, const Options& options, const OptionalTensor& grad_loss, const HeadGrads& grads) {
  const Loss loss(in.input, in.linear_weight.size(0), in.target, in.weight, options);
  const Tensor losses = loss.allocate_rows();
  run(in.input, {loss.criterion(), matrix_of(in.input), matrix_of(in.linear_weight), matrix_of(in.linear_bias),
                 loss.column(losses), grad_loss ? loss.checked_upstream(*grad_loss) : Matrix{}, matrix_of(grads.input),
                 matrix_of(grads.weight), matrix_of(grads.bias)});
  return loss.reduced(losses);
}

Tensor head_forward(const HeadInputs& in, const Options& options) { return run_head(in, options, {}, {}); }

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> head_backward(const HeadInputs& in, const Tensor& grad_loss,
                                                                         const Options& options, Needs needs) {
  const HeadGrads grads = {allocate_grad(needs[0], in.input), allocate_grad(needs[1], in.linear_weight),
                           allocate_grad(needs[2], in.linear_bias)};
  run_head(in, options, grad_loss, grads);
  return {grads.input, grads.weight, grads.bias};
}

std::tuple<Tensor, OptionalTensor, OptionalTensor, OptionalTensor> head_step(const HeadInputs& in,
                                                                             const Options& options, bool for_input,
                                                                             bool for_weight, bool for_bias) {
  const HeadGrads grads = {allocate_grad(for_input, in.input),
                           for_weight ? OptionalTensor(allocate(in.linear_weight)) : std::nullopt,
                           allocate_grad(for_bias, in.linear_bias)};
  return {run_head(in, options, {}, grads), grads.input, grads.weight, grads.bias};
}

}  // namespace

#define HEAD_INPUT_SLOTS \
  "input: [N, D]", "linear_weight: [C, D]", "target: int64[N]", Optional("linear_bias: [C]"), Optional("weight: acc[C]")

FUSEDOPS_OP(linear_cross_entropy)
    .Inputs({HEAD_INPUT_SLOTS})
    .Outputs({"loss: acc"})
    .Attrs({CROSS_ENTROPY_ATTRIBUTE_SLOTS})
    .Strided({"linear_weight"})
    .Autocast("lower")
    .FUSEDOPS_DEVICE<with_structs<head_forward>>();

FUSEDOPS_GRAD_OP(linear_cross_entropy)
    .Inputs({"input", "linear_weight", "target", "linear_bias", "weight", Grad("loss")})
    .Outputs({Optional(Grad("input")), Optional(Grad("linear_weight")), Grad("linear_bias")})
    .Attrs({CROSS_ENTROPY_ATTRIBUTE_SLOTS})
    .FUSEDOPS_DEVICE<with_structs<head_backward>>();

FUSEDOPS_OP(linear_cross_entropy_step)
    .Inputs({HEAD_INPUT_SLOTS})
    .Outputs({"loss: acc", Optional("d_input: [N, D]"), Optional("d_weight: [C, D]"), Optional("d_bias: [C]")})
    .Attrs({CROSS_ENTROPY_ATTRIBUTE_SLOTS, "for_input: bool = true", "for_weight: bool = true",
            "for_bias: bool = true"})
    .Strided({"linear_weight"})
    .FUSEDOPS_DEVICE<with_structs<head_step>>();

}  // namespace fusedops::cross_entropy

// One layer of torch's LSTM. N sequences, S steps, Z directions; the input is I wide, the memory D, and the state P,
// which is D unless `weight_hr` projects it.
#include <fusedops/extension.h>

#include "ops/lstm/cell.h"
#include "ops/recurrent/layer.h"

namespace fusedops::lstm {
namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor> forward(
    const Tensor& input, const Tensor& hx, const Tensor& cx, const Tensor& weight_ih, const Tensor& weight_hh,
    const OptionalTensor& bias_ih, const OptionalTensor& bias_hh, const OptionalTensor& weight_hr,
    const OptionalTensor& weight_ih_reverse, const OptionalTensor& weight_hh_reverse,
    const OptionalTensor& bias_ih_reverse, const OptionalTensor& bias_hh_reverse,
    const OptionalTensor& weight_hr_reverse, const OptionalTensor& batch_sizes, Needs needs) {
  const recurrent::KernelsOf kernels(Cell{weight_hr.has_value()});
  const recurrent::Parameters first = {weight_ih, weight_hh, bias_ih, bias_hh, weight_hr};
  const recurrent::Parameters second = {weight_ih_reverse, weight_hh_reverse, bias_ih_reverse, bias_hh_reverse,
                                        weight_hr_reverse};
  const auto results = layer_forward(kernels, {input, hx, cx, {first, second}, batch_sizes}, needs[3]);
  return {results.rows, results.state, results.memory, results.saved};
}

using Gradients = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor, OptionalTensor,
                             OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor>;

Gradients backward(const Tensor& input, const Tensor& weight_ih, const Tensor& weight_hh,
                   const OptionalTensor& weight_hr, const OptionalTensor& weight_ih_reverse,
                   const OptionalTensor& weight_hh_reverse, const OptionalTensor& weight_hr_reverse,
                   const OptionalTensor& batch_sizes, const Tensor& gates, const Tensor& grad_out,
                   const Tensor& grad_h_n, const Tensor& grad_c_n, Needs needs) {
  const recurrent::KernelsOf kernels(Cell{weight_hr.has_value()});
  const recurrent::Parameters first = {weight_ih, weight_hh, {}, {}, weight_hr};
  const recurrent::Parameters second = {weight_ih_reverse, weight_hh_reverse, {}, {}, weight_hr_reverse};
  const auto grads =
      layer_backward(kernels, {input, grad_h_n, grad_c_n, {first, second}, batch_sizes}, gates, grad_out, needs);
  const auto& [ahead, reverse] = grads.parameters;
  return {grads.rows, grads.state, grads.memory, ahead[0],   ahead[1],   ahead[2],  ahead[3],
          ahead[4],   reverse[0],  reverse[1],   reverse[2], reverse[3], reverse[4]};
}

}  // namespace

FUSEDOPS_OP(lstm_layer)
    .Inputs({"input: [..., I]", "hx: [Z, N, P]", "cx: [Z, N, D]", "weight_ih: [4*D, I]", "weight_hh: [4*D, P]",
             Optional("bias_ih: [4*D]"), Optional("bias_hh: [4*D]"), Optional("weight_hr: [P, D]"),
             Optional("weight_ih_reverse: [4*D, I]"), Optional("weight_hh_reverse: [4*D, P]"),
             Optional("bias_ih_reverse: [4*D]"), Optional("bias_hh_reverse: [4*D]"),
             Optional("weight_hr_reverse: [P, D]"), Optional(Host("batch_sizes: int64[S]"))})
    .Outputs({"out: [..., Z*P]", "h_n: [Z, N, P]", "c_n: [Z, N, D]", Saved("gates: [..., Z*(5*D + P)]")})
    .Strided({"weight_ih", "weight_hh", "weight_hr", "weight_ih_reverse", "weight_hh_reverse", "weight_hr_reverse"})
    .Autocast("lower")
    .FUSEDOPS_DEVICE<forward>();

FUSEDOPS_GRAD_OP(lstm_layer)
    .Inputs({"input", "weight_ih", "weight_hh", "weight_hr", "weight_ih_reverse", "weight_hh_reverse",
             "weight_hr_reverse", "batch_sizes", "gates", Grad("out"), Grad("h_n"), Grad("c_n")})
    .Outputs({Grad("input"), Grad("hx"), Grad("cx"), Grad("weight_ih"), Grad("weight_hh"), Grad("bias_ih"),
              Grad("bias_hh"), Grad("weight_hr"), Grad("weight_ih_reverse"), Grad("weight_hh_reverse"),
              Grad("bias_ih_reverse"), Grad("bias_hh_reverse"), Grad("weight_hr_reverse")})
    .FUSEDOPS_DEVICE<backward>();

}  // namespace fusedops::lstm

// One layer of torch's RNN. N sequences, S steps, Z directions; the input is I wide, and the state D.
//
// rnn_layer saves twice as much as rnn_layer_v2. It is here for the stored programs that name it.
#include <fusedops/extension.h>
#include <torch/csrc/stable/ops.h>

#include "ops/recurrent/layer.h"
#include "ops/rnn/cell.h"

namespace fusedops::rnn {
namespace {

recurrent::KernelsOf<Cell> kernels_for(const std::string& nonlinearity, bool saves_result) {
  STD_TORCH_CHECK(nonlinearity == "tanh" || nonlinearity == "relu", "`nonlinearity` must be tanh or relu, got '",
                  nonlinearity, "'");
  return recurrent::KernelsOf(Cell{nonlinearity == "tanh" ? Activation::kTanh : Activation::kRelu, saves_result});
}

std::tuple<Tensor, Tensor, Tensor, Tensor> forward(
    const Tensor& input, const Tensor& hx, const Tensor& weight_ih, const Tensor& weight_hh,
    const OptionalTensor& bias_ih, const OptionalTensor& bias_hh, const OptionalTensor& weight_ih_reverse,
    const OptionalTensor& weight_hh_reverse, const OptionalTensor& bias_ih_reverse,
    const OptionalTensor& bias_hh_reverse, const OptionalTensor& batch_sizes, const std::string& nonlinearity,
    Needs needs) {
  const recurrent::Parameters first = {weight_ih, weight_hh, bias_ih, bias_hh};
  const recurrent::Parameters second = {weight_ih_reverse, weight_hh_reverse, bias_ih_reverse, bias_hh_reverse};
  const auto results =
      layer_forward(kernels_for(nonlinearity, false), {input, hx, {}, {first, second}, batch_sizes}, needs[2]);
  return {results.rows, results.state, results.saved, needs[3] ? torch::stable::clone(results.state) : Tensor()};
}

recurrent::PlainLayerGrads backward(const Tensor& input, const Tensor& weight_ih, const Tensor& weight_hh,
                                    const OptionalTensor& weight_ih_reverse, const OptionalTensor& weight_hh_reverse,
                                    const OptionalTensor& batch_sizes, const Tensor& states, const Tensor& last,
                                    const Tensor& grad_out, const Tensor& grad_h_n, const std::string& nonlinearity,
                                    Needs needs) {
  const recurrent::LayerArguments arguments = {
      input, grad_h_n, {}, {{weight_ih, weight_hh}, {weight_ih_reverse, weight_hh_reverse}}, batch_sizes, last};
  return plain_layer_grads(layer_backward(kernels_for(nonlinearity, false), arguments, states, grad_out, needs));
}

std::tuple<Tensor, Tensor, Tensor> forward_v1(const Tensor& input, const Tensor& hx, const Tensor& weight_ih,
                                              const Tensor& weight_hh, const OptionalTensor& bias_ih,
                                              const OptionalTensor& bias_hh, const OptionalTensor& weight_ih_reverse,
                                              const OptionalTensor& weight_hh_reverse,
                                              const OptionalTensor& bias_ih_reverse,
                                              const OptionalTensor& bias_hh_reverse, const OptionalTensor& batch_sizes,
                                              const std::string& nonlinearity, Needs needs) {
  const recurrent::Parameters first = {weight_ih, weight_hh, bias_ih, bias_hh};
  const recurrent::Parameters second = {weight_ih_reverse, weight_hh_reverse, bias_ih_reverse, bias_hh_reverse};
  const auto results =
      layer_forward(kernels_for(nonlinearity, true), {input, hx, {}, {first, second}, batch_sizes}, needs[2]);
  return {results.rows, results.state, results.saved};
}

recurrent::PlainLayerGrads backward_v1(const Tensor& input, const Tensor& weight_ih, const Tensor& weight_hh,
                                       const OptionalTensor& weight_ih_reverse, const OptionalTensor& weight_hh_reverse,
                                       const OptionalTensor& batch_sizes, const Tensor& states, const Tensor& grad_out,
                                       const Tensor& grad_h_n, const std::string& nonlinearity, Needs needs) {
  const recurrent::LayerArguments arguments = {
      input, grad_h_n, {}, {{weight_ih, weight_hh}, {weight_ih_reverse, weight_hh_reverse}}, batch_sizes};
  return plain_layer_grads(layer_backward(kernels_for(nonlinearity, true), arguments, states, grad_out, needs));
}

}  // namespace

FUSEDOPS_OP(rnn_layer_v2)
    .Inputs({"input: [..., I]", "hx: [Z, N, D]", "weight_ih: [D, I]", "weight_hh: [D, D]", Optional("bias_ih: [D]"),
             Optional("bias_hh: [D]"), Optional("weight_ih_reverse: [D, I]"), Optional("weight_hh_reverse: [D, D]"),
             Optional("bias_ih_reverse: [D]"), Optional("bias_hh_reverse: [D]"),
             Optional(Host("batch_sizes: int64[S]"))})
    .Outputs({"out: [..., Z*D]", "h_n: [Z, N, D]", Saved("states: [..., Z*D]"), Saved("last: [Z, N, D]")})
    .Attrs({"nonlinearity: std::string = \"tanh\""})
    .Strided({"weight_ih", "weight_hh", "weight_ih_reverse", "weight_hh_reverse"})
    .Autocast("lower")
    .FUSEDOPS_DEVICE<forward>();

FUSEDOPS_GRAD_OP(rnn_layer_v2)
    .Inputs({"input", "weight_ih", "weight_hh", "weight_ih_reverse", "weight_hh_reverse", "batch_sizes", "states",
             "last", Grad("out"), Grad("h_n")})
    .Outputs({Grad("input"), Grad("hx"), Grad("weight_ih"), Grad("weight_hh"), Grad("bias_ih"), Grad("bias_hh"),
              Grad("weight_ih_reverse"), Grad("weight_hh_reverse"), Grad("bias_ih_reverse"), Grad("bias_hh_reverse")})
    .Attrs({"nonlinearity: std::string"})
    .FUSEDOPS_DEVICE<backward>();

FUSEDOPS_OP(rnn_layer)
    .Inputs({"input: [..., I]", "hx: [Z, N, D]", "weight_ih: [D, I]", "weight_hh: [D, D]", Optional("bias_ih: [D]"),
             Optional("bias_hh: [D]"), Optional("weight_ih_reverse: [D, I]"), Optional("weight_hh_reverse: [D, D]"),
             Optional("bias_ih_reverse: [D]"), Optional("bias_hh_reverse: [D]"),
             Optional(Host("batch_sizes: int64[S]"))})
    .Outputs({"out: [..., Z*D]", "h_n: [Z, N, D]", Saved("states: [..., 2*Z*D]")})
    .Attrs({"nonlinearity: std::string = \"tanh\""})
    .Strided({"weight_ih", "weight_hh", "weight_ih_reverse", "weight_hh_reverse"})
    .Autocast("lower")
    .FUSEDOPS_DEVICE<forward_v1>();

FUSEDOPS_GRAD_OP(rnn_layer)
    .Inputs({"input", "weight_ih", "weight_hh", "weight_ih_reverse", "weight_hh_reverse", "batch_sizes", "states",
             Grad("out"), Grad("h_n")})
    .Outputs({Grad("input"), Grad("hx"), Grad("weight_ih"), Grad("weight_hh"), Grad("bias_ih"), Grad("bias_hh"),
              Grad("weight_ih_reverse"), Grad("weight_hh_reverse"), Grad("bias_ih_reverse"), Grad("bias_hh_reverse")})
    .Attrs({"nonlinearity: std::string"})
    .FUSEDOPS_DEVICE<backward_v1>();

}  // namespace fusedops::rnn

// One layer of torch's GRU, with blocks in the order r, u, c. N sequences, S steps, Z directions; the input is I wide,
// and the state D.
#include <fusedops/detail/host/matmul.h>
#include <fusedops/extension.h>

#include "ops/gru/weight_grads.h"
#include "ops/recurrent/layer.h"

namespace fusedops::gru {
namespace {

recurrent::KernelsOf<Cell> torch_kernels(bool reset_after) {
  return recurrent::KernelsOf(
      Cell{Activation::kSigmoid, Activation::kTanh, reset_after, /*update_keeps=*/true, /*reset_first=*/true});
}

void recurrent_grads(const Tensor& like, const recurrent::Recurrence& recurrence, const recurrent::Walk& walk,
                     const Matrix& input_sums, const Tensor (&grads)[recurrent::kParameters]) {
  const int64_t width = recurrence.width();
  if (grads[recurrent::kWeightHh].defined()) {
    const Matrix grad = matrix_of(grads[recurrent::kWeightHh]).transposed();
    weight_grads(like, recurrence, walk, grad.col_range(0, 2 * width), grad.col_range(2 * width, width));
  }
  if (grads[recurrent::kBiasHh].defined()) {
    const Matrix grad = matrix_of(grads[recurrent::kBiasHh]);
    const bool reset_after = recurrence.last_stage == 0;
    const int64_t shared = (reset_after ? 2 : 3) * width;  // the input's sums, wherever r does not scale it
    sum_rows(like, input_sums.col_range(0, shared), grad.col_range(0, shared));
    if (reset_after) {
      sum_rows(like, walk.stages[0].kept, grad.col_range(shared, width));
    }
  }
}

std::tuple<Tensor, Tensor, Tensor> torch_forward(const Tensor& input, const Tensor& hx, const Tensor& weight_ih,
                                                 const Tensor& weight_hh, const OptionalTensor& bias_ih,
                                                 const OptionalTensor& bias_hh, const OptionalTensor& weight_ih_reverse,
                                                 const OptionalTensor& weight_hh_reverse,
                                                 const OptionalTensor& bias_ih_reverse,
                                                 const OptionalTensor& bias_hh_reverse,
                                                 const OptionalTensor& batch_sizes, bool reset_after, Needs needs) {
  const recurrent::Parameters first = {weight_ih, weight_hh, bias_ih, bias_hh};
  const recurrent::Parameters second = {weight_ih_reverse, weight_hh_reverse, bias_ih_reverse, bias_hh_reverse};
  const auto results =
      layer_forward(torch_kernels(reset_after), {input, hx, {}, {first, second}, batch_sizes}, needs[2]);
  return {results.rows, results.state, results.saved};
}

recurrent::PlainLayerGrads torch_backward(const Tensor& input, const Tensor& weight_ih, const Tensor& weight_hh,
                                          const OptionalTensor& weight_ih_reverse,
                                          const OptionalTensor& weight_hh_reverse, const OptionalTensor& batch_sizes,
                                          const Tensor& gates, const Tensor& grad_out, const Tensor& grad_h_n,
                                          bool reset_after, Needs needs) {
  const recurrent::LayerArguments arguments = {
      input, grad_h_n, {}, {{weight_ih, weight_hh}, {weight_ih_reverse, weight_hh_reverse}}, batch_sizes};
  return plain_layer_grads(
      layer_backward(torch_kernels(reset_after), arguments, gates, grad_out, needs, recurrent_grads));
}

}  // namespace

FUSEDOPS_OP(gru_layer)
    .Inputs({"input: [..., I]", "hx: [Z, N, D]", "weight_ih: [3*D, I]", "weight_hh: [3*D, D]",
             Optional("bias_ih: [3*D]"), Optional("bias_hh: [3*D]"), Optional("weight_ih_reverse: [3*D, I]"),
             Optional("weight_hh_reverse: [3*D, D]"), Optional("bias_ih_reverse: [3*D]"),
             Optional("bias_hh_reverse: [3*D]"), Optional(Host("batch_sizes: int64[S]"))})
    .Outputs({"out: [..., Z*D]", "h_n: [Z, N, D]", Saved("gates: [..., 5*Z*D]")})
    .Attrs({"reset_after: bool = true"})
    .Strided({"weight_ih", "weight_hh", "weight_ih_reverse", "weight_hh_reverse"})
    .Autocast("lower")
    .FUSEDOPS_DEVICE<torch_forward>();

FUSEDOPS_GRAD_OP(gru_layer)
    .Inputs({"input", "weight_ih", "weight_hh", "weight_ih_reverse", "weight_hh_reverse", "batch_sizes", "gates",
             Grad("out"), Grad("h_n")})
    .Outputs({Grad("input"), Grad("hx"), Grad("weight_ih"), Grad("weight_hh"), Grad("bias_ih"), Grad("bias_hh"),
              Grad("weight_ih_reverse"), Grad("weight_hh_reverse"), Grad("bias_ih_reverse"), Grad("bias_hh_reverse")})
    .Attrs({"reset_after: bool"})
    .FUSEDOPS_DEVICE<torch_backward>();

}  // namespace fusedops::gru

// Paddle's GRU: N sequences end to end in T rows that are already projected, blocks of D in the order u, r, c.
#include <fusedops/detail/host/matmul.h>
#include <fusedops/extension.h>

#include "ops/gru/weight_grads.h"

namespace fusedops::gru {
namespace {

using recurrent::Recurrence;
using recurrent::Walk;

Activation parse_activation(const std::string& name, const char* argument) {
  constexpr std::pair<const char*, Activation> kChoices[] = {{"sigmoid", Activation::kSigmoid},
                                                             {"tanh", Activation::kTanh},
                                                             {"relu", Activation::kRelu},
                                                             {"identity", Activation::kIdentity}};
  for (const auto& [choice, activation] : kChoices) {
    if (name == choice) {
      return activation;
    }
  }
  STD_TORCH_CHECK(false, "`", argument, "` must be one of sigmoid, tanh, relu, identity, got '", name, "'");
}

Cell make_cell(const std::string& activation, const std::string& gate_activation, bool origin_mode) {
  return {parse_activation(gate_activation, "gate_activation"), parse_activation(activation, "activation"),
          /*reset_after=*/false, /*update_keeps=*/origin_mode, /*reset_first=*/false};
}

// Flattened, the [D, 3D] weight is a [D, 2D] matrix and then a [D, D] one.
std::pair<Matrix, Matrix> split_weight(const Tensor& weight) {
  const Matrix whole = matrix_of(weight);
  const int64_t width = whole.rows;
  void* const candidate = whole.col_range(2 * width * width, 0).data;
  return {{whole.data, whole.dtype, width, 2 * width, 2 * width}, {candidate, whole.dtype, width, width, width}};
}

std::tuple<Tensor, Tensor> gru_forward(const Tensor& input, const Tensor& lengths, const Tensor& weight,
                                       const OptionalTensor& bias, const OptionalTensor& h0,
                                       const std::string& activation, const std::string& gate_activation,
                                       bool is_reverse, bool origin_mode, Needs needs) {
  const recurrent::KernelsOf kernels(make_cell(activation, gate_activation, origin_mode));
  const Timetable timetable = Timetable::end_to_end(lengths, input);
  const int64_t rows = input.size(0);
  const int64_t width = weight.size(0);
  Recurrence recurrence = make_recurrence(input, kernels.anatomy(), timetable, width, std::nullopt, /*backward=*/false);
  const Tensor out = allocate(input, {rows, width}, recurrence.dtype);
  const Tensor gates =
      needs[1] ? allocate(input, {rows, (Cell::kSavedBlocks + 1) * width}, recurrence.dtype) : Tensor();

  Walk& walk = recurrence.walks[0];
  walk.descending = is_reverse;
  std::tie(walk.stages[0].weight, walk.stages[1].weight) = split_weight(weight);
  walk.stages[0].bias = matrix_of(bias).col_range(0, 2 * width);
  walk.stages[1].bias = matrix_of(bias).col_range(2 * width, width);
  walk.start.state = matrix_of(h0);
  walk.projected = matrix_of(input);
  walk.out = matrix_of(out);
  walk.saved = matrix_of(gates);
  run(input, kernels, recurrence, timetable);
  return {out, gates};
}

std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor> gru_backward(
    const Tensor& lengths, const Tensor& weight, const Tensor& gates, const Tensor& grad_out,
    const std::string& activation, const std::string& gate_activation, bool is_reverse, bool origin_mode, Needs needs) {
  const recurrent::KernelsOf kernels(make_cell(activation, gate_activation, origin_mode));
  const Timetable timetable = Timetable::end_to_end(lengths, gates);
  const int64_t width = weight.size(0);
  Recurrence recurrence = make_recurrence(gates, kernels.anatomy(), timetable, width, std::nullopt, /*backward=*/true);
  const auto gradient = [&](bool needed, int64_t rows, int64_t cols) {
    return needed ? allocate(gates, {rows, cols}, recurrence.dtype) : Tensor();
  };
  const Tensor grad_input = gradient(true, gates.size(0), 3 * width);  // the other gradients are made from it
  const Tensor grad_weight = gradient(needs[1], width, 3 * width);
  const Tensor grad_bias = gradient(needs[2], 1, 3 * width);
  const Tensor grad_h0 = gradient(needs[3], lengths.size(0), width);

  Walk& walk = recurrence.walks[0];
  walk.descending = !is_reverse;
  std::tie(walk.stages[0].weight, walk.stages[1].weight) = split_weight(weight);
  walk.end.state = matrix_of(grad_h0);
  walk.projected = matrix_of(grad_input);
  walk.out = matrix_of(grad_out);
  walk.saved = matrix_of(gates);
  run(gates, kernels, recurrence, timetable);

  if (needs[1]) {
    const auto [gate_part, candidate_part] = split_weight(grad_weight);
    weight_grads(gates, recurrence, walk, gate_part, candidate_part);
  }
  if (needs[2]) {
    sum_rows(gates, walk.projected, matrix_of(grad_bias));
  }
  return {grad_input, grad_weight, grad_bias, grad_h0};
}

}  // namespace

FUSEDOPS_OP(gru)
    .Inputs({"input: [T, 3*D]", Host("lengths: int64[N]"), "weight: [D, 3*D]", Optional("bias: [1, 3*D]"),
             Optional("h0: [N, D]")})
    .Outputs({"out: [T, D]", Saved("gates: [T, 5*D]")})
    .Attrs({"activation: std::string = \"tanh\"", "gate_activation: std::string = \"sigmoid\"",
            "is_reverse: bool = false", "origin_mode: bool = false"})
    .Autocast("lower")
    .FUSEDOPS_DEVICE<gru_forward>();

FUSEDOPS_GRAD_OP(gru)
    .Inputs({"lengths", "weight", "gates", Grad("out")})
    .Outputs({Grad("input"), Grad("weight"), Grad("bias"), Grad("h0")})
    .Attrs({"activation: std::string", "gate_activation: std::string", "is_reverse: bool", "origin_mode: bool"})
    .FUSEDOPS_DEVICE<gru_backward>();

}  // namespace fusedops::gru

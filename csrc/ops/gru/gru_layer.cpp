// One layer of torch's GRU, input projection included, in Z = 1 or 2 directions. Blocks are in the order r, u, c.
//
// `input` is time-major: [steps, N, I], or a PackedSequence's [T, I] with its `batch_sizes`.
#include <fusedops/detail/host/matmul.h>

#include "ops/gru/operators.h"
#include "ops/gru/recurrence.h"

namespace fusedops::gru {
namespace {

// The parameters of one direction, and their gradients, in the order of the op's slots.
enum Parameter { kWeightIh, kWeightHh, kBiasIh, kBiasHh, kParameters };

// What the forward and the backward pass both work out from their arguments.
class Layer {
 public:
  // `states` is hx or the gradient of h_n, [Z, N, D].
  Layer(const Tensor& input, const Tensor& states, const OptionalTensor& batch_sizes, bool reset_after, bool backward)
      : input_(input),
        timetable_(make_timetable(input, states.size(1), batch_sizes)),
        recurrence(make_recurrence(input, {Activation::kSigmoid, Activation::kTanh, reset_after, true, true},
                                   timetable_, states.size(2), backward)) {}

  void set_weights(const Tensor& states, const Tensor& weight_hh, const OptionalTensor& weight_ih_reverse,
                   const OptionalTensor& weight_hh_reverse) {
    STD_TORCH_CHECK(weight_ih_reverse.has_value() == weight_hh_reverse.has_value(),
                    "`weight_ih_reverse` and `weight_hh_reverse` must be given together");
    recurrence.directions = weight_hh_reverse ? 2 : 1;
    STD_TORCH_CHECK(states.size(0) == recurrence.directions, "`hx` must have a first size of ", recurrence.directions,
                    ", the number of directions, got ", states.size(0));
    for (int direction = 0; direction < recurrence.directions; ++direction) {
      Walk& walk = recurrence.walks[direction];
      walk.descending = (direction == 1) != recurrence.backward;
      std::tie(walk.gate_weight, walk.candidate_weight) = split_weight(direction == 0 ? weight_hh : *weight_hh_reverse);
      walk.start = states_of(states, direction);
    }
  }

  std::pair<Matrix, Matrix> split_weight(const Tensor& weight_hh) const {
    const Matrix whole = matrix_of(weight_hh).transposed();
    return {whole.col_range(0, 2 * whole.rows), whole.col_range(2 * whole.rows, whole.rows)};
  }

  Tensor allocate_if(bool needed, Sizes sizes) const {
    return needed ? allocate(input_, sizes, recurrence.dtype) : Tensor();
  }

  // Shaped like `input`, with `blocks` times D columns for each direction.
  Tensor allocate_rows(int64_t blocks) const {
    std::vector<int64_t> sizes(input_.sizes().begin(), input_.sizes().end());
    sizes.back() = recurrence.directions * blocks * recurrence.width;
    return allocate(input_, sizes, recurrence.dtype);
  }

  Matrix columns_of(const Tensor& rows, int direction) const {
    const Matrix matrix = matrix_of(rows);
    const int64_t cols = matrix.cols / recurrence.directions;
    return matrix.col_range(direction * cols, cols);
  }

  Matrix states_of(const Tensor& states, int direction) const {
    return matrix_of(states).row_range(direction * recurrence.schedule.sequences, recurrence.schedule.sequences);
  }

  void run() const { gru::run(input_, recurrence, timetable_); }

 private:
  static Timetable make_timetable(const Tensor& input, int64_t sequences, const OptionalTensor& batch_sizes) {
    STD_TORCH_CHECK(input.dim() == (batch_sizes ? 2 : 3),
                    "`input` must have 3 dimensions, or 2 with `batch_sizes`, got ", input.dim());
    if (batch_sizes) {
      return Timetable::packed(*batch_sizes, sequences, input);
    }
    STD_TORCH_CHECK(input.size(1) == sequences, "`hx` must hold the ", input.size(1), " sequences of `input`, got ",
                    sequences);
    return Timetable::dense(input.size(0), sequences);
  }

  const Tensor& input_;
  const Timetable timetable_;

 public:
  Recurrence recurrence;
};

// After a backward walk: the gradients of its parameters, in those of `grads` that are defined.
void parameter_grads(const Layer& layer, const Tensor& input, const Walk& walk, const Tensor (&grads)[kParameters]) {
  const Cell& cell = layer.recurrence.cell;
  const int64_t width = layer.recurrence.width;
  if (grads[kWeightIh].defined()) {
    matmul(input, walk.projected.transposed(), matrix_of(input), matrix_of(grads[kWeightIh]));
  }
  if (grads[kWeightHh].defined()) {
    const auto [gate_part, candidate_part] = layer.split_weight(grads[kWeightHh]);
    weight_grads(input, cell, walk, gate_part, candidate_part);
  }
  Matrix terms = walk.projected;
  if (grads[kBiasIh].defined()) {
    sum_rows(input, terms, matrix_of(grads[kBiasIh]));
    terms = matrix_of(grads[kBiasIh]);  // the other bias has the same sums wherever r does not scale it
  }
  if (grads[kBiasHh].defined()) {
    const Matrix grad = matrix_of(grads[kBiasHh]);
    const int64_t shared = (cell.reset_after ? 2 : 3) * width;
    sum_rows(input, terms.col_range(0, shared), grad.col_range(0, shared));
    if (cell.reset_after) {
      sum_rows(input, walk.grad_inner, grad.col_range(shared, width));
    }
  }
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> layer_forward(const Tensor& input, const Tensor& hx, const Tensor& weight_ih,
                                                 const Tensor& weight_hh, const OptionalTensor& bias_ih,
                                                 const OptionalTensor& bias_hh, const OptionalTensor& weight_ih_reverse,
                                                 const OptionalTensor& weight_hh_reverse,
                                                 const OptionalTensor& bias_ih_reverse,
                                                 const OptionalTensor& bias_hh_reverse,
                                                 const OptionalTensor& batch_sizes, bool reset_after, Needs needs) {
  Layer layer(input, hx, batch_sizes, reset_after, /*backward=*/false);
  layer.set_weights(hx, weight_hh, weight_ih_reverse, weight_hh_reverse);
  STD_TORCH_CHECK(weight_hh_reverse || !(bias_ih_reverse || bias_hh_reverse),
                  "`bias_ih_reverse` and `bias_hh_reverse` need the reverse direction's weights");
  const bool saves = needs[2];
  const Tensor out = layer.allocate_rows(1);
  const Tensor h_n = layer.allocate_if(true, hx.sizes());
  // The projection goes where the gates will replace it.
  const Tensor gates = layer.allocate_rows(saves ? kSavedBlocks : 3);
  for (int direction = 0; direction < layer.recurrence.directions; ++direction) {
    const bool first = direction == 0;
    Walk& walk = layer.recurrence.walks[direction];
    walk.bias = matrix_of(first ? bias_hh : bias_hh_reverse);
    walk.end = layer.states_of(h_n, direction);
    walk.projected = layer.columns_of(gates, direction).col_range(0, 3 * layer.recurrence.width);
    walk.out = layer.columns_of(out, direction);
    walk.saved = saves ? layer.columns_of(gates, direction) : Matrix{};
    matmul(input, matrix_of(input), matrix_of(first ? weight_ih : *weight_ih_reverse).transposed(), walk.projected,
           {false, matrix_of(first ? bias_ih : bias_ih_reverse)});
  }
  layer.run();
  return {out, h_n, gates};
}

LayerGradients layer_backward(const Tensor& input, const Tensor& weight_ih, const Tensor& weight_hh,
                              const OptionalTensor& weight_ih_reverse, const OptionalTensor& weight_hh_reverse,
                              const OptionalTensor& batch_sizes, const Tensor& gates, const Tensor& grad_out,
                              const Tensor& grad_h_n, bool reset_after, Needs needs) {
  Layer layer(input, grad_h_n, batch_sizes, reset_after, /*backward=*/true);
  layer.set_weights(grad_h_n, weight_hh, weight_ih_reverse, weight_hh_reverse);
  const int64_t width = layer.recurrence.width;
  const Tensor grad_input = layer.allocate_if(needs[0], input.sizes());
  const Tensor grad_hx = layer.allocate_if(needs[1], grad_h_n.sizes());
  const Tensor grad_gates = layer.allocate_rows(reset_after ? 4 : 3);
  for (int direction = 0; direction < layer.recurrence.directions; ++direction) {
    Walk& walk = layer.recurrence.walks[direction];
    const Matrix blocks = layer.columns_of(grad_gates, direction);
    walk.end = layer.states_of(grad_hx, direction);
    walk.projected = blocks.col_range(0, 3 * width);
    walk.out = layer.columns_of(grad_out, direction);
    walk.saved = layer.columns_of(gates, direction);
    walk.grad_inner = reset_after ? blocks.col_range(3 * width, width) : Matrix{};
  }
  layer.run();

  Tensor grads[2][kParameters];
  for (int direction = 0; direction < layer.recurrence.directions; ++direction) {
    const Walk& walk = layer.recurrence.walks[direction];
    if (needs[0]) {
      const Matrix weight = matrix_of(direction == 0 ? weight_ih : *weight_ih_reverse);
      matmul(input, walk.projected, weight, matrix_of(grad_input), {/*accumulate=*/direction > 0});
    }
    for (int parameter = 0; parameter < kParameters; ++parameter) {
      const bool needed = needs[2 + direction * kParameters + parameter];
      const Sizes sizes = (parameter == kWeightIh ? weight_ih : weight_hh).sizes();
      grads[direction][parameter] = layer.allocate_if(needed, sizes.slice(0, parameter < kBiasIh ? 2 : 1));
    }
    parameter_grads(layer, input, walk, grads[direction]);
  }
  return {grad_input,  grad_hx,     grads[0][0], grads[0][1], grads[0][2],
          grads[0][3], grads[1][0], grads[1][1], grads[1][2], grads[1][3]};
}

}  // namespace fusedops::gru

#include "ops/recurrent/layer.h"

#include <fusedops/detail/cpu/gemm.h>
#include <fusedops/detail/host/matmul.h>

namespace fusedops::recurrent {
namespace {

Timetable timetable_of(const LayerArguments& arguments) {
  const Tensor& input = arguments.input;
  const int64_t sequences = arguments.state.size(1);
  STD_TORCH_CHECK(input.dim() == (arguments.batch_sizes ? 2 : 3),
                  "`input` must have 3 dimensions, or 2 with `batch_sizes`, got ", input.dim());
  if (arguments.batch_sizes) {
    return Timetable::packed(*arguments.batch_sizes, sequences, input);
  }
  STD_TORCH_CHECK(input.size(1) == sequences, "`hx` must hold the ", input.size(1), " sequences of `input`, got ",
                  sequences);
  return Timetable::dense(input.size(0), sequences);
}

int checked_directions(const LayerArguments& arguments) {
  const auto& [forward, reverse] = arguments.parameters;
  STD_TORCH_CHECK(reverse[kWeightIh].has_value() == reverse[kWeightHh].has_value(),
                  "`weight_ih_reverse` and `weight_hh_reverse` must be given together");
  const int directions = reverse[kWeightHh] ? 2 : 1;
  STD_TORCH_CHECK(arguments.state.size(0) == directions, "`hx` must have a first size of ", directions,
                  ", the number of directions, got ", arguments.state.size(0));
  STD_TORCH_CHECK(directions == 2 || !(reverse[kBiasIh] || reverse[kBiasHh]),
                  "`bias_ih_reverse` and `bias_hh_reverse` need the reverse direction's weights");
  STD_TORCH_CHECK(reverse[kWeightHr].has_value() == (directions == 2 && forward[kWeightHr]),
                  "`weight_hr_reverse` must be given just when `weight_hr` and the reverse direction's weights are");
  return directions;
}

Recurrence recurrence_of(const Anatomy& anatomy, const LayerArguments& arguments, const Timetable& timetable,
                         bool backward) {
  const int64_t state_width = arguments.state.size(2);
  const int64_t width = arguments.memory ? arguments.memory->size(2) : state_width;
  if (!arguments.parameters[0][kWeightHr]) {
    STD_TORCH_CHECK(state_width == width, "without `weight_hr`, `hx` must be as wide as `cx`, ", width, ", got ",
                    state_width);
    return make_recurrence(arguments.input, anatomy, timetable, width, std::nullopt, backward);
  }
  STD_TORCH_CHECK(state_width <= width && (state_width > 0 || width == 0), "`weight_hr` must have from 1 to ", width,
                  " rows, the width of `cx`, got ", state_width);
  return make_recurrence(arguments.input, anatomy, timetable, width, state_width, backward);
}

// What the forward and the backward pass both work out from their arguments.
class Layer {
 public:
  Layer(const Kernels& kernels, const LayerArguments& arguments, bool backward)
      : kernels_(kernels),
        arguments_(arguments),
        timetable_(timetable_of(arguments)),
        anatomy(kernels.anatomy()),
        recurrence(recurrence_of(anatomy, arguments, timetable_, backward)) {
    recurrence.directions = checked_directions(arguments);
    const int64_t first = anatomy.first_blocks * recurrence.width();
    const int64_t rest = projected_cols() - first;
    for (int direction = 0; direction < recurrence.directions; ++direction) {
      const Parameters& parameters = arguments.parameters[direction];
      const Matrix weight = matrix_of(parameters[kWeightHh]).transposed();
      const Matrix bias = matrix_of(parameters[kBiasHh]);
      Walk& walk = recurrence.walks[direction];
      walk.descending = (direction == 1) != backward;
      walk.stages[0] = {weight.col_range(0, first), bias.col_range(0, first), {}};
      walk.stages[1] = parameters[kWeightHr]
                           ? StageMatrices{matrix_of(parameters[kWeightHr]).transposed(), {}, {}}
                           : StageMatrices{weight.col_range(first, rest), bias.col_range(first, rest), {}};
      walk.start = {states_of(matrix_of(arguments.state), direction),
                    states_of(matrix_of(arguments.memory ? arguments.memory : arguments.carried), direction)};
    }
  }

  int64_t projected_cols() const { return anatomy.input_blocks * recurrence.width(); }

  Tensor allocate_like(bool needed, const OptionalTensor& model) const {
    return needed && model ? allocate(arguments_.input, model->sizes(), recurrence.dtype) : Tensor();
  }

  // Shaped like `input`, with `cols` columns for each direction.
  Tensor allocate_rows(int64_t cols) const {
    std::vector<int64_t> sizes(arguments_.input.sizes().begin(), arguments_.input.sizes().end());
    sizes.back() = recurrence.directions * cols;
    return allocate(arguments_.input, sizes, recurrence.dtype);
  }

  // The same, with a cache line to spare where the columns would crowd into a few of the cache's sets. The weights'
  // gradients read these rows by column, and would otherwise have to copy them first.
  Tensor allocate_spread_rows(int64_t cols) const {
    constexpr int64_t kLineBytes = 64;
    const int64_t size = size_of(recurrence.dtype);
    const bool crowds = recurrence.directions * cols * size % cpu::detail::kAliasingBytes == 0;
    return allocate_rows(cols + (crowds ? kLineBytes / size : 0));
  }

  Matrix columns_of(const Tensor& rows, int direction) const {
    const Matrix matrix = matrix_of(rows);
    const int64_t cols = matrix.cols / recurrence.directions;
    return matrix.col_range(direction * cols, cols);
  }

  // Leaves the last states in those of `results` that are defined.
  void run(const LayerResults& results) {
    for (int direction = 0; direction < recurrence.directions; ++direction) {
      recurrence.walks[direction].end = {states_of(matrix_of(results.state), direction),
                                         states_of(matrix_of(results.memory), direction)};
    }
    recurrent::run(arguments_.input, kernels_, recurrence, timetable_);
  }

 private:
  Matrix states_of(const Matrix& states, int direction) const {
    return states.row_range(direction * recurrence.schedule.sequences, recurrence.schedule.sequences);
  }

  const Kernels& kernels_;
  const LayerArguments& arguments_;
  const Timetable timetable_;

 public:
  const Anatomy anatomy;
  Recurrence recurrence;
};

}  // namespace

void summed_recurrent_grads(const Tensor& like, const Recurrence& recurrence, const Walk& walk,
                            const Matrix& input_sums, const Tensor (&grads)[kParameters]) {
  if (grads[kWeightHh].defined()) {
    matmul(like, walk.projected.transposed(), previous_states(recurrence, walk), matrix_of(grads[kWeightHh]));
  }
  if (grads[kBiasHh].defined()) {
    sum_rows(like, input_sums, matrix_of(grads[kBiasHh]));
  }
  if (grads[kWeightHr].defined()) {
    matmul(like, walk.stages[1].kept.transposed(), walk.stages[0].kept, matrix_of(grads[kWeightHr]));
  }
}

LayerResults layer_forward(const Kernels& kernels, const LayerArguments& arguments, bool saves) {
  Layer layer(kernels, arguments, /*backward=*/false);
  Recurrence& recurrence = layer.recurrence;
  const int64_t saved_cols = layer.anatomy.saved_blocks * recurrence.width() + recurrence.state_width();
  LayerResults results;
  results.rows = layer.allocate_rows(recurrence.state_width());
  results.state = layer.allocate_like(true, arguments.state);
  results.memory = layer.allocate_like(true, arguments.memory);
  // The projection goes where the gates will replace it.
  results.saved = layer.allocate_rows(saves ? saved_cols : layer.projected_cols());
  for (int direction = 0; direction < recurrence.directions; ++direction) {
    const Parameters& parameters = arguments.parameters[direction];
    Walk& walk = recurrence.walks[direction];
    walk.projected = layer.columns_of(results.saved, direction).col_range(0, layer.projected_cols());
    walk.out = layer.columns_of(results.rows, direction);
    walk.saved = saves ? layer.columns_of(results.saved, direction) : Matrix{};
    matmul(arguments.input, matrix_of(arguments.input), matrix_of(parameters[kWeightIh]).transposed(), walk.projected,
           {false, matrix_of(parameters[kBiasIh])});
  }
  layer.run(results);
  return results;
}

LayerResults layer_backward(const Kernels& kernels, const LayerArguments& arguments, const Tensor& saved,
                            const Tensor& grad_out, const Needs& needs, RecurrentGrads recurrent_grads) {
  Layer layer(kernels, arguments, /*backward=*/true);
  Recurrence& recurrence = layer.recurrence;
  const Tensor& input = arguments.input;
  const int keeping_stages = layer.anatomy.keeps ? recurrence.last_stage + 1 : 0;
  int64_t kept_cols = 0;
  for (int stage = 0; stage < keeping_stages; ++stage) {
    kept_cols += recurrence.stages[stage].width;
  }

  int slot = 0;
  LayerResults results;
  results.rows = layer.allocate_like(needs[slot++], input);
  results.state = layer.allocate_like(needs[slot++], arguments.state);
  results.memory = layer.allocate_like(arguments.memory && needs[slot++], arguments.memory);
  const Tensor row_grads = layer.allocate_spread_rows(layer.projected_cols() + kept_cols);
  for (int direction = 0; direction < recurrence.directions; ++direction) {
    Walk& walk = recurrence.walks[direction];
    const Matrix columns = layer.columns_of(row_grads, direction);
    walk.projected = columns.col_range(0, layer.projected_cols());
    for (int stage = 0; stage < keeping_stages; ++stage) {
      walk.stages[stage].kept =
          columns.col_range(layer.projected_cols() + stage * recurrence.width(), recurrence.stages[stage].width);
    }
    walk.out = layer.columns_of(grad_out, direction);
    walk.saved = layer.columns_of(saved, direction);
  }
  layer.run(results);

  for (int direction = 0; direction < recurrence.directions; ++direction) {
    const Parameters& parameters = arguments.parameters[direction];
    const Walk& walk = recurrence.walks[direction];
    auto& grads = results.parameters[direction];
    for (int parameter = 0; parameter < (arguments.memory ? kParameters : kWeightHr); ++parameter) {
      if (needs[slot++]) {
        const bool is_bias = parameter == kBiasIh || parameter == kBiasHh;  // which the grad ops are not given
        grads[parameter] = is_bias ? allocate(input, {layer.projected_cols()}, recurrence.dtype)
                                   : layer.allocate_like(true, parameters[parameter]);
      }
    }
    if (results.rows.defined()) {
      matmul(input, walk.projected, matrix_of(parameters[kWeightIh]), matrix_of(results.rows),
             {/*accumulate=*/direction > 0});
    }
    if (grads[kWeightIh].defined()) {
      matmul(input, walk.projected.transposed(), matrix_of(input), matrix_of(grads[kWeightIh]));
    }
    Matrix input_sums = walk.projected;
    if (grads[kBiasIh].defined()) {
      input_sums = matrix_of(grads[kBiasIh]);
      sum_rows(input, walk.projected, input_sums);
    }
    recurrent_grads(input, recurrence, walk, input_sums, grads);
  }
  return results;
}

PlainLayerGrads plain_layer_grads(const LayerResults& grads) {
  const auto& [forward, reverse] = grads.parameters;
  return {grads.rows, grads.state, forward[0], forward[1], forward[2],
          forward[3], reverse[0],  reverse[1], reverse[2], reverse[3]};
}

}  // namespace fusedops::recurrent

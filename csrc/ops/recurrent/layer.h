// One of torch's recurrent layers, input projection included, in Z = 1 or 2 directions.
//
// `input` is time-major: [steps, N, I], or a PackedSequence's [T, I] with its `batch_sizes`. The operators'
// declarations have checked the shapes.
#pragma once

#include <array>

#include "ops/recurrent/recurrence.h"

namespace fusedops::recurrent {

// Of one direction, in the order of the operators' slots.
enum Parameter { kWeightIh, kWeightHh, kBiasIh, kBiasHh, kWeightHr, kParameters };
using Parameters = std::array<OptionalTensor, kParameters>;

struct LayerArguments {
  const Tensor& input;
  const Tensor& state;    // [Z, N, P]: hx, or the gradient of h_n
  OptionalTensor memory;  // [Z, N, D]: cx, or the gradient of c_n
  Parameters parameters[2];
  const OptionalTensor& batch_sizes;
  OptionalTensor carried = {};  // [Z, N, D]: what the memory starts as, in a layer that has no cx
};

// Backward, each is a gradient, and undefined if it is not needed.
struct LayerResults {
  Tensor rows;  // out, or the input's gradient
  Tensor state;
  Tensor memory;
  Tensor saved;
  Tensor parameters[2][kParameters];
};

// After a backward walk, fills those of the gradients of weight_hh, bias_hh and weight_hr that are defined.
// `input_sums` is a matrix whose rows add up to those of walk.projected.
using RecurrentGrads = void (*)(const Tensor& like, const Recurrence& recurrence, const Walk& walk,
                                const Matrix& input_sums, const Tensor (&grads)[kParameters]);

// For a cell that adds each block of the first stage's product to its input.
void summed_recurrent_grads(const Tensor& like, const Recurrence& recurrence, const Walk& walk,
                            const Matrix& input_sums, const Tensor (&grads)[kParameters]);

LayerResults layer_forward(const Kernels& kernels, const LayerArguments& arguments, bool saves);

// `needs` is of the input, the states and each direction's parameters. Only a layer with a memory has a weight_hr slot.
LayerResults layer_backward(const Kernels& kernels, const LayerArguments& arguments, const Tensor& saved,
                            const Tensor& grad_out, const Needs& needs,
                            RecurrentGrads recurrent_grads = summed_recurrent_grads);

// The results of the grad op of a layer with no memory.
using PlainLayerGrads = std::tuple<Tensor, Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor, OptionalTensor,
                                   OptionalTensor, OptionalTensor, OptionalTensor>;

PlainLayerGrads plain_layer_grads(const LayerResults& grads);

}  // namespace fusedops::recurrent

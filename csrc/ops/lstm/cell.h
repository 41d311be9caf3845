// The LSTM's cell. With x the projected input, h the state and c the memory:
//   i, f, g, o = sigmoid, sigmoid, tanh, sigmoid of the four blocks of x + h @ W + b
//   c = f * c + i * g
//   h = o * tanh(c), or with a projection, in a second stage, h = (o * tanh(c)) @ W_r
#pragma once

#include "ops/recurrent/units.h"

namespace fusedops::lstm {

struct Cell {
  enum Block { kInput, kForget, kCandidate, kOutput, kOldMemory };
  static constexpr int kInputBlocks = 4;
  static constexpr int kSavedBlocks = 5;

  bool projects;

  // The projection's gradient is made from its operand and the gradient of its result.
  recurrent::Anatomy anatomy() const { return {kInputBlocks, kSavedBlocks, kInputBlocks, /*keeps=*/projects}; }

  template <typename U, typename V = typename U::Value>
  FUSEDOPS_CELL_INLINE V forward(int stage, U& units) const {
    if (stage == 1) {
      return units.product(0);
    }
    const V input = U::sigmoid(units.input(kInput) + units.product(kInput));
    const V forget = U::sigmoid(units.input(kForget) + units.product(kForget));
    const V candidate = U::tanh(units.input(kCandidate) + units.product(kCandidate));
    const V output = U::sigmoid(units.input(kOutput) + units.product(kOutput));
    const V old_memory = units.memory();
    const V memory = forget * old_memory + input * candidate;
    units.set_memory(memory);
    units.save(kInput, U::fold(input));
    units.save(kForget, U::fold(forget));
    units.save(kCandidate, candidate);
    units.save(kOutput, U::fold(output));
    units.save(kOldMemory, old_memory);
    return output * U::tanh(memory);
  }

  template <typename U, typename V>
  FUSEDOPS_CELL_INLINE void backward(int stage, U& units, V grad) const {
    if (stage == 1) {
      units.keep(grad);
      units.set_product_grad(0, grad);
      return;
    }
    const auto input = U::unfold(units.saved(kInput));
    const auto forget = U::unfold(units.saved(kForget));
    const auto output = U::unfold(units.saved(kOutput));
    const V candidate = units.saved(kCandidate);
    const V old_memory = units.saved(kOldMemory);
    const V squashed = U::tanh(forget.value * old_memory + input.value * candidate);
    const V grad_memory = units.memory() + grad * output.value * (1 - squashed * squashed);
    units.set_memory(grad_memory * forget.value);
    units.set_sum_grad(kInput, grad_memory * candidate * input.slope());
    units.set_sum_grad(kForget, grad_memory * old_memory * forget.slope());
    units.set_sum_grad(kCandidate, grad_memory * input.value * (1 - candidate * candidate));
    units.set_sum_grad(kOutput, grad * squashed * output.slope());
    units.keep(output.value * squashed);
  }
};

}  // namespace fusedops::lstm

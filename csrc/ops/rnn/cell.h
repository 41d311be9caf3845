// Elman's cell: h = activation(x + h @ W + b).
#pragma once

#include "ops/recurrent/activation.h"

namespace fusedops::rnn {

struct Cell {
  static constexpr int kInputBlocks = 1;
  static constexpr int kSavedBlocks = 1;

  Activation activation;

  recurrent::Anatomy anatomy() const { return {kInputBlocks, kSavedBlocks, kInputBlocks, /*keeps=*/false}; }

  template <typename U, typename V = typename U::Value>
  FUSEDOPS_CELL_INLINE V forward(int, U& units) const {
    const V state = recurrent::activate<U>(activation, units.input(0) + units.product(0));
    units.save(0, state);
    return state;
  }

  template <typename U, typename V>
  FUSEDOPS_CELL_INLINE void backward(int, U& units, V grad) const {
    units.set_sum_grad(0, recurrent::activation_grad(activation, units.saved(0), grad));
  }
};

}  // namespace fusedops::rnn

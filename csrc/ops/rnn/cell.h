// Elman's cell: h = activation(x + h @ W + b).
//
// The backward pass needs h, which is the state that the next row has saved as its previous one. So it carries h from
// step to step as the cell's memory, starting from the last state.
#pragma once

#include "ops/recurrent/activation.h"

namespace fusedops::rnn {

struct Cell {
  static constexpr int kInputBlocks = 1;
  static constexpr int kSavedBlocks = 1;

  Activation activation;
  bool saves_result;  // in each row, for a grad op that is not given the last state

  recurrent::Anatomy anatomy() const {
    return {kInputBlocks, saves_result ? kSavedBlocks : 0, kInputBlocks, /*keeps=*/false};
  }

  template <typename U, typename V = typename U::Value>
  FUSEDOPS_CELL_INLINE V forward(int, U& units) const {
    const V state = recurrent::activate<U>(activation, units.input(0) + units.product(0));
    if (saves_result) {
      units.save(0, state);
    }
    return state;
  }

  template <typename U, typename V>
  FUSEDOPS_CELL_INLINE void backward(int, U& units, V grad) const {
    const V state = saves_result ? units.saved(0) : units.memory();
    units.set_memory(units.previous());
    units.set_sum_grad(0, recurrent::activation_grad<U>(activation, state, grad));
  }
};

}  // namespace fusedops::rnn

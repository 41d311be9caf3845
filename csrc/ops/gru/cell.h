// The GRU's cell. With x the projected input and h the state:
//   r = gate_activation(x_r + h @ W_r + b_r)
//   u = gate_activation(x_u + h @ W_u + b_u)
//   c = activation(x_c + r * (h @ W_c + b_c))  if reset_after, else  activation(x_c + (r * h) @ W_c + b_c)
//   h = u * h + (1 - u) * c                    if update_keeps, else (1 - u) * h + u * c
// Unless reset_after, the candidate c is a second stage, for which u waits in the memory.
#pragma once

#include "ops/recurrent/activation.h"

namespace fusedops::gru {

struct Cell {
  // The two gates come first. The inner block is h @ W_c + b_c if reset_after, else r * h.
  enum Block { kCandidate = 2, kInner };
  static constexpr int kInputBlocks = 3;
  static constexpr int kSavedBlocks = 4;

  Activation gate_activation;
  Activation activation;
  bool reset_after;
  bool update_keeps;
  bool reset_first;  // the order of the gates: r, u (torch, and so whenever reset_after) or u, r (Paddle)

  // If reset_after it keeps the inner block's gradient, which is not x_c's.
  recurrent::Anatomy anatomy() const { return {kInputBlocks, kSavedBlocks, reset_after ? 3 : 2, reset_after}; }

  template <typename U, typename V = typename U::Value>
  FUSEDOPS_CELL_INLINE V forward(int stage, U& units) const {
    const V state = units.state();
    V update;
    V recurrent_part;
    if (stage == 0) {
      const V first = recurrent::activate<U>(gate_activation, units.input(0) + units.product(0));
      const V second = recurrent::activate<U>(gate_activation, units.input(1) + units.product(1));
      const V reset = reset_first ? first : second;
      const V inner = reset_after ? units.product(kCandidate) : reset * state;
      update = reset_first ? second : first;
      units.save(0, has_sigmoid_gates() ? U::fold(first) : first);
      units.save(1, has_sigmoid_gates() ? U::fold(second) : second);
      units.save(kInner, inner);
      if (!reset_after) {
        units.set_memory(update);
        return inner;
      }
      recurrent_part = reset * inner;
    } else {
      update = units.memory();
      recurrent_part = units.product(0);
    }
    const V candidate = recurrent::activate<U>(activation, units.input(kCandidate) + recurrent_part);
    units.save(kCandidate, candidate);
    return update * (update_keeps ? state : candidate) + (1 - update) * (update_keeps ? candidate : state);
  }

  template <typename U, typename V>
  FUSEDOPS_CELL_INLINE void backward(int stage, U& units, V grad) const {
    const auto reset = saved_gate<U>(reset_first ? units.saved(0) : units.saved(1));
    if (stage == 0 && !reset_after) {
      units.set_state(units.state() + grad * reset.value);
      return set_gate_grads(units, gate_grad<U>(reset, grad * units.previous()), units.memory());
    }
    const auto update = saved_gate<U>(reset_first ? units.saved(1) : units.saved(0));
    const V candidate = units.saved(kCandidate);
    const V gap = update_keeps ? units.previous() - candidate : candidate - units.previous();
    const V grad_update = gate_grad<U>(update, grad * gap);
    const V grad_candidate =
        recurrent::activation_grad<U>(activation, candidate, grad * (update_keeps ? update.complement : update.value));
    units.set_state(grad * (update_keeps ? update.value : update.complement));
    units.set_input_grad(kCandidate, grad_candidate);
    if (reset_after) {
      set_gate_grads(units, gate_grad<U>(reset, grad_candidate * units.saved(kInner)), grad_update);
      units.set_product_grad(kCandidate, grad_candidate * reset.value);
      units.keep(grad_candidate * reset.value);
    } else {
      units.set_product_grad(0, grad_candidate);
      units.set_memory(grad_update);
    }
  }

 private:
  FUSEDOPS_CELL_INLINE bool has_sigmoid_gates() const { return gate_activation == Activation::kSigmoid; }

  template <typename U, typename V>
  FUSEDOPS_CELL_INLINE recurrent::Gate<V> saved_gate(V saved) const {
    return has_sigmoid_gates() ? U::unfold(saved) : recurrent::Gate<V>{saved, 1 - saved};
  }

  template <typename U, typename V>
  FUSEDOPS_CELL_INLINE V gate_grad(recurrent::Gate<V> gate, V grad) const {
    return has_sigmoid_gates() ? grad * gate.slope() : recurrent::activation_grad<U>(gate_activation, gate.value, grad);
  }

  template <typename U, typename V>
  FUSEDOPS_CELL_INLINE void set_gate_grads(U& units, V reset, V update) const {
    units.set_sum_grad(0, reset_first ? reset : update);
    units.set_sum_grad(1, reset_first ? update : reset);
  }
};

}  // namespace fusedops::gru

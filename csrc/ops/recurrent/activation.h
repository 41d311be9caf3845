// Activations that a cell takes as an option: sigmoid, tanh, relu or identity.
#pragma once

#include "ops/recurrent/units.h"

namespace fusedops::recurrent {

template <typename U, typename V>
FUSEDOPS_CELL_INLINE V activate(Activation activation, V x) {
  if (activation == Activation::kSigmoid) {
    return U::sigmoid(x);
  }
  if (activation == Activation::kTanh) {
    return U::tanh(x);
  }
  return activation == Activation::kRelu ? U::relu(x) : x;
}

// The gradient of an activation's argument, given its result y and the gradient of y. Only results are saved, so the
// slopes cannot come from dual numbers.
template <typename U, typename V>
FUSEDOPS_CELL_INLINE V activation_grad(Activation activation, V y, V grad) {
  if (activation == Activation::kSigmoid) {
    return grad * (y * (1 - y));
  }
  if (activation == Activation::kTanh) {
    return grad * (1 - y * y);
  }
  return activation == Activation::kRelu ? U::relu_grad(y, grad) : grad;
}

}  // namespace fusedops::recurrent

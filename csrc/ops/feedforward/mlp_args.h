// The middle of the feed-forward: y = dropout(activation(a @ w1 + bias1)) @ w2 + bias2. Every matrix has the weights'
// dtype, and any size may be 0. The weights and their gradients may be transposed.
#pragma once

#include "ops/feedforward/kernels.h"

namespace fusedops::feedforward {

struct Mlp {
  Matrix a;      // [R, D]; in the backward pass, only read for grad_w1
  Matrix w1;     // [D, F]
  Matrix w2;     // [F, D]
  Matrix bias1;  // [1, F], optional
  Matrix bias2;  // [1, D], optional
  Activation activation;
  Dropout dropout;
  // [R, F]: a @ w1 + bias1, kept for the backward pass and optional in the forward pass. It is rounded once, after the
  // bias, and both passes activate the rounded value: they must agree on which side of a kink it lies.
  Matrix product;

  // The same for `count` rows from `first` on.
  Mlp row_range(int64_t first, int64_t count) const {
    Mlp part = *this;
    part.a = a.row_range(first, count);
    part.product = product.row_range(first, count);
    part.dropout.first_row += first;
    return part;
  }
};

// All but grad_y are optional outputs.
struct MlpGrads {
  Matrix grad_y;
  Matrix grad_a;
  bool accumulate_a = false;  // adds to what grad_a holds
  Matrix grad_w1;
  Matrix grad_w2;
  Matrix grad_bias;  // of bias1

  bool need_grad_product() const { return grad_a || grad_w1 || grad_bias; }
};

}  // namespace fusedops::feedforward

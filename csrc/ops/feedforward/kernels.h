// What each device provides for the feed-forward, beside the toolkit's products and norms.
//
//   forward    a = add_norm(x)          product = a @ w1 + bias1     hidden = activate(product)
//              y = hidden @ w2 + bias2      out = add_norm(y, residual = x)
//   backward   the same in reverse. Only `product` and the layer norm's input are kept; the rest is recomputed.
//
// Every matrix has at least one row and one column, and contiguous rows that follow each other with no gap, at any
// alignment. Parameters and their gradients have one row. A field marked optional may be absent. Arithmetic is in
// Acc<T>, with T the weights' dtype. Sums over rows are deterministic.
#pragma once

#include <cstddef>

#include <fusedops/detail/shared/activation.h>
#include <fusedops/detail/shared/dropout.h>
#include <fusedops/detail/shared/matrix.h>

namespace fusedops::feedforward {

// hidden = dropout(activation(product)), all in T.
struct ActivateArgs {
  Matrix product;
  Activation activation;  // kRelu, kGelu, kGeluTanh or kSilu
  Dropout dropout;
  Matrix hidden;  // out; may be `product` itself
};

// Recomputes forward.hidden, here optional, and turns its gradient into that of `product`, in place. All in T.
struct ActivateGradArgs {
  ActivateArgs forward;
  Matrix grad;
  Matrix grad_bias;  // optional out: the sum of the new `grad` over rows
};

// The uninitialised device memory, aligned to 64 bytes, that the host must pass as `workspace`. It may be 0.
size_t workspace_bytes(const ActivateGradArgs& args);

void activate(const ActivateArgs& args, void* stream);
void activate_grad(const ActivateGradArgs& args, void* workspace, void* stream);

// The middle of the feed-forward: y = dropout(activation(a @ w1 + bias1)) @ w2 + bias2. Here every matrix has the
// weights' dtype, and any size may be 0. The weights and their gradients may be transposed.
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

// Where the device has products that can carry the elementwise work in their epilogues, these do it all and return
// true.
bool try_fused(const Mlp& mlp, const Matrix& y);
bool try_fused(const Mlp& mlp, const MlpGrads& grads);

}  // namespace fusedops::feedforward

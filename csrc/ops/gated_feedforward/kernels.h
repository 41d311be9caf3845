// What each device provides for the gated feed-forward, beside the toolkit's products.
//
// Every matrix has at least one row and one column, contiguous rows at any stride and alignment, and one dtype T.
// Arithmetic is in Acc<T>.
#pragma once

#include <fusedops/detail/shared/activation.h>
#include <fusedops/detail/shared/dropout.h>
#include <fusedops/detail/shared/matrix.h>

namespace fusedops::gated_feedforward {

// hidden = dropout(activation(gate) * up), and with `grad` its derivative too. All are [R, F].
struct Gating {
  Activation activation;  // kRelu, kGelu, kGeluTanh or kSilu
  Dropout dropout;
  Matrix gate;
  Matrix up;
  Matrix hidden;        // out; may be `up` itself; optional beside `grad`
  Matrix grad = {};     // optional: the gradient of `hidden`, turned into that of `gate`
  Matrix grad_up = {};  // out, beside `grad`

  // The operand that a product forms just before: the gradient in the backward pass, and `up` in the forward pass.
  const Matrix& product() const { return grad ? grad : up; }
};

void run(const Gating& gating, void* stream);

// Where the device's products can carry the gating in their epilogue, this forms gating.product() = a @ b + bias, gates
// it and returns true.
bool try_after_product(const Matrix& a, const Matrix& b, const Matrix& bias, const Gating& gating);

// How many of the rows of `gate` go through the products at a time.
int64_t chunk_rows(const Matrix& gate);

}  // namespace fusedops::gated_feedforward

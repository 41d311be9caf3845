// Activation and dropout on a block that is in cache: the body of the row kernels and of the products' epilogues.
#pragma once

#include "ops/feedforward/kernels.h"

namespace fusedops::feedforward {

// Every matrix holds the type T of the arithmetic, and has contiguous rows.
struct ActivateBlock {
  Activation activation;
  Dropout dropout;
  int64_t row;  // the block's place in the whole
  int64_t col;
  Matrix product;
  Matrix hidden;     // out; may be `product` itself; optional beside `grad`
  Matrix grad = {};  // optional: the gradient of `hidden`, turned into that of `product`
};

template <typename T>
void activate_block(const ActivateBlock& block);

}  // namespace fusedops::feedforward

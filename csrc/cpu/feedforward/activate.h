// Bias, activation and dropout on a block that is in cache: the body of the row kernels and of the products' epilogues.
#pragma once

#include "ops/feedforward/kernels.h"

namespace fusedops::feedforward {

// Every matrix holds T and has contiguous rows.
template <typename T>
struct ActivateBlock {
  Activation activation;
  Dropout dropout;
  const T* bias;  // optional, for all columns
  int64_t row;    // the block's place in the whole
  int64_t col;
  Matrix product;
  Matrix hidden;     // out; may be `product` itself; optional beside `grad`
  Matrix grad = {};  // optional: the gradient of `hidden`, turned into that of `product`
};

template <typename T>
void activate_block(const ActivateBlock<T>& block);

}  // namespace fusedops::feedforward

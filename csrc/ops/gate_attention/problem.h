// What both passes derive from their arguments: sizes, the checks that shapes alone cannot state, and the biases as
// the kernels read them.
#pragma once

#include <vector>

#include <fusedops/detail/host/tensors.h>

#include "ops/gate_attention/kernels.h"

namespace fusedops::gate_attention {

using torch::stable::Tensor;

class Problem {
 public:
  // `source` is what keys and values are projected from.
  Problem(const Tensor& query, const Tensor& source, const Tensor& key_weight, int64_t heads);

  // Appends the tensors of one argument to attention.biases.
  void add_biases(const char* name, const std::vector<Tensor>& biases);

  // Zeros in the dtype of sums, shaped like `biases`, to which the backward kernel will add. The first of them is
  // attention.biases[first].
  std::vector<Tensor> start_bias_gradients(const std::vector<Tensor>& biases, int first);

  // The leading dimensions, followed by `sizes`.
  std::vector<int64_t> shape(std::initializer_list<int64_t> sizes) const;

  // Whether there is no score at all. The kernels are then not called, and what they would write is zero.
  bool is_empty() const { return rows == 0 || attention.queries == 0 || attention.keys == 0 || attention.width == 0; }

  // The rows to take at a time, at least 1.
  int64_t chunk_size(bool training) const;

  int64_t rows = 1;
  int64_t channels;  // H * C
  Attention attention = {};

 private:
  Strides strides_of(const Tensor& bias) const;

  std::vector<int64_t> leading_;
  std::vector<Tensor> copies_;  // keeps rearranged biases alive
};

}  // namespace fusedops::gate_attention

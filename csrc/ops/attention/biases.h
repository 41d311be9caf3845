// From tensors to the biases of a ScoreGrid, with the checks that declared shapes cannot state.
#pragma once

#include <fusedops/detail/host/tensors.h>

#include <string>
#include <vector>

#include "ops/attention/score_grid.h"

namespace fusedops::attention {

using torch::stable::Tensor;

std::string text_of(Sizes sizes);

// Fills in the batch axes and the biases of `grid`, and must outlive its use.
class Biases {
 public:
  // All but the last `trailing` dimensions of `query` are the rows.
  Biases(ScoreGrid& grid, const Tensor& query, int trailing);

  // Appends the tensors of one argument. The grid must have its sizes by now.
  void add(const char* name, const std::vector<Tensor>& biases);

  // Zeros in the dtype of sums, shaped like `biases`, to which the backward kernel will add. The first of them is
  // grid.biases[first].
  std::vector<Tensor> start_gradients(const std::vector<Tensor>& biases, int first);

  // The leading dimensions, followed by `sizes`.
  std::vector<int64_t> shape(std::initializer_list<int64_t> sizes) const;

  int64_t rows() const { return rows_; }

 private:
  Strides strides_of(const Tensor& bias) const;

  ScoreGrid& grid_;
  std::vector<int64_t> leading_;
  int64_t rows_ = 1;
  std::vector<Tensor> copies_;  // keeps rearranged biases alive
};

}  // namespace fusedops::attention

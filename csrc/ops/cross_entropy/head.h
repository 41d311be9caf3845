// A linear layer and the cross-entropy of its result: logits = input @ weight.T + bias, which are never whole in
// memory.
#pragma once

#include <initializer_list>

#include "ops/cross_entropy/kernels.h"

namespace fusedops::cross_entropy {

// All matrices but the two columns have one dtype, and all but the weight and its gradient are contiguous.
struct Head {
  Criterion criterion;
  Matrix input;        // [N, D]
  Matrix weight;       // [C, D]
  Matrix bias;         // optional row
  Matrix losses;       // out, a column
  Matrix upstream;     // a column, or absent for ones
  Matrix grad_input;   // optional out
  Matrix grad_weight;  // optional out
  Matrix grad_bias;    // optional out

  bool has_grads() const { return grad_input || grad_weight || grad_bias; }

  Head row_range(int64_t first, int64_t count) const {
    Head part = *this;
    part.criterion = criterion.row_range(first, count);
    for (Matrix* matrix : {&part.input, &part.losses, &part.upstream, &part.grad_input}) {
      *matrix = matrix->row_range(first, count);
    }
    return part;
  }
};

}  // namespace fusedops::cross_entropy

// Row kernels that add a bias, dropout and a residual, and normalise the sum. Each device implements them.
//
// Every matrix has at least one row and one column, and contiguous rows that follow each other with no gap, at any
// alignment. Parameters and their gradients have one row. A field marked optional may be absent. Arithmetic is in
// Acc<T>; fields marked "T or Acc" may each be either. Sums over rows are deterministic.
#pragma once

#include <cstddef>

#include <fusedops/detail/shared/dropout.h>
#include <fusedops/detail/shared/matrix.h>

namespace fusedops {

struct LayerNorm {
  bool enabled = false;
  Matrix scale;  // optional, T or Acc
  Matrix shift;  // optional, T or Acc
  double epsilon = 0.0;
};

// sum = residual + dropout(input + bias), and out = norm(sum), or sum if the norm is not enabled. With nothing but
// `input` and `out` it converts a dtype. The variance is taken about the mean, never as E[v^2] - E[v]^2.
// Where `input` and `out` share a dtype, the norm must read the sum rounded to it, as the backward pass will.
struct AddNormArgs {
  Matrix input;  // T or Acc
  Matrix bias;   // optional, T or Acc
  Dropout dropout;
  Matrix residual;  // optional, T or Acc
  LayerNorm norm;
  Matrix sum;  // optional out, T or Acc
  Matrix out;  // T or Acc; `sum` or `out` may be `input` itself
};

// grad_sum = norm'(grad_out) + grad_skip, and grad_input = dropout(grad_sum). The norm's statistics are recomputed.
// Every matrix is T or Acc, and every output is optional.
struct AddNormGradArgs {
  Matrix grad_out;
  LayerNorm norm;    // its shift is not read
  Matrix sum;        // present if the norm is enabled
  Matrix grad_skip;  // optional: the gradient that reaches `sum` around the norm
  Dropout dropout;
  Matrix grad_sum;
  Matrix grad_input;
  Matrix grad_bias;   // the sum of grad_input over rows
  Matrix grad_scale;  // these two only if the norm is enabled
  Matrix grad_shift;
};

// The uninitialised device memory, aligned to 64 bytes, that the host must pass as `workspace`. It may be 0.
FUSEDOPS_PART(norm) size_t workspace_bytes(const AddNormGradArgs& args);

FUSEDOPS_PART(norm) void add_norm(const AddNormArgs& args, void* stream);
FUSEDOPS_PART(norm) void add_norm_grad(const AddNormGradArgs& args, void* workspace, void* stream);

}  // namespace fusedops

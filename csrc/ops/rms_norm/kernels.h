// The RMS norm's kernels. csrc/cpu and csrc/cuda each implement them. For each row, with r = 1 / sqrt(mean(x^2) + eps):
//
//   out = x * r * weight
//   grad_input = r * (g - x * r^2 * mean(g * x)), with g = grad_out * weight
//   grad_weight = the sum over rows of grad_out * x * r
//
// Every matrix has at least one row and one column, and contiguous rows at any alignment. All have the input's dtype T
// but the weight and its gradient, which may have any that is computed in Acc<T>. Each result is rounded once, and the
// sum over rows is deterministic.
#pragma once

#include <fusedops/detail/shared/matrix.h>

namespace fusedops::rms_norm {

struct Norm {
  Matrix input;
  Matrix weight;  // optional, one row
  double eps;
};

// r is recomputed: the backward pass reads each row anyway.
struct NormGrads {
  Matrix grad_out;
  Matrix grad_input;   // optional out
  Matrix grad_weight;  // optional out
};

void normalize(const Norm& norm, const Matrix& out, void* stream);

// The uninitialised device memory that the host must pass as `workspace`. It may be 0.
int64_t workspace_bytes(const NormGrads& grads);
void normalize_grad(const Norm& norm, const NormGrads& grads, void* workspace, void* stream);

}  // namespace fusedops::rms_norm

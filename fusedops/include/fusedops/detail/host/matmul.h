// Large matrix products, on either device.
#pragma once

#include <fusedops/detail/host/tensors.h>

namespace fusedops {

struct MatmulOptions {
  bool accumulate = false;  // adds to what c holds
  Matrix bias = {};         // optional row of c's dtype, or of a's, added to every row
};

// c = a @ b on the device of `like`, summed in float32 or better. Any size may be 0. a and b have one dtype and any
// strides; c has that dtype, or float32 beside a half type, and contiguous rows or columns. On the CPU alone, a and b
// may also mix float32 with a half type.
FUSEDOPS_PART(host)
void matmul(const Tensor& like, const Matrix& a, const Matrix& b, const Matrix& c, const MatmulOptions& options = {});

// out = the sum of the rows of `matrix`, or out += that, in float32 or better: the gradient of a bias.
FUSEDOPS_PART(host)
void sum_rows(const Tensor& like, const Matrix& matrix, const Matrix& out, bool accumulate = false);

// matmul through torch's own mm: always on CUDA, and on the CPU where torch_is_faster.
FUSEDOPS_PART(host)
void torch_matmul(const Tensor& like, const Matrix& a, const Matrix& b, const Matrix& c, const MatmulOptions& options);

}  // namespace fusedops

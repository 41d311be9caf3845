// Products are torch's, and sums over rows are ours.
#include <fusedops/detail/support.h>

#include <fusedops/detail/cuda/sum_rows.h>
#include <fusedops/detail/host/matmul.h>

namespace fusedops {

void matmul(const torch::stable::Tensor& like, const Matrix& a, const Matrix& b, const Matrix& c,
            const MatmulOptions& options) {
  torch_matmul(like, a, b, c, options);
}

void sum_rows(const torch::stable::Tensor& like, const Matrix& matrix, const Matrix& out, bool accumulate) {
  const Buffer workspace(like, cuda::sum_rows_workspace_bytes(matrix));
  cuda::sum_rows({matrix, out, accumulate}, workspace.data(), current_stream());
}

}  // namespace fusedops

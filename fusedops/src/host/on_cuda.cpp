// What host code does differently on CUDA. Products are torch's, and sums over rows are ours.
#include <fusedops/detail/cuda/device.h>
#include <fusedops/detail/cuda/sum_rows.h>
#include <fusedops/detail/host/live_rows.h>
#include <fusedops/detail/host/matmul.h>

namespace fusedops {

void matmul(const Tensor& like, const Matrix& a, const Matrix& b, const Matrix& c, const MatmulOptions& options) {
  torch_matmul(like, a, b, c, options);
}

void sum_rows(const Tensor& like, const Matrix& matrix, const Matrix& out, bool accumulate) {
  const Buffer workspace(like, cuda::sum_rows_workspace_bytes(matrix));
  cuda::sum_rows({matrix, out, accumulate}, workspace.data(), current_stream());
}

bool LiveRows::can_skip() { return false; }

LiveRows LiveRows::of(const Matrix&, int64_t, std::initializer_list<Matrix>, const Matrix&) { return {}; }

void LiveRows::gather(const Matrix&, const Matrix&) const { throw std::logic_error("a GPU leaves no rows out"); }

void LiveRows::spread(const Matrix&, const Matrix&) const { throw std::logic_error("a GPU leaves no rows out"); }

Tensor table_on_device(const Tensor& like, const Tensor& table) {
  Tensor copy = allocate(like, table.sizes(), ScalarType::Long);
  cuda::upload(static_cast<int64_t*>(copy.data_ptr()), static_cast<const int64_t*>(table.const_data_ptr()),
               table.numel(), current_stream());
  return copy;
}

}  // namespace fusedops

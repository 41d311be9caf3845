// What host code does differently on the CPU.
#include <fusedops/detail/cpu/gemm.h>
#include <fusedops/detail/host/matmul.h>

namespace fusedops {

void matmul(const Tensor& like, const Matrix& a, const Matrix& b, const Matrix& c, const MatmulOptions& options) {
  if (cpu::detail::torch_is_faster(a, b, c)) {
    torch_matmul(like, a, b, c, options);
  } else {
    cpu::gemm(a, b, c, {options.accumulate, options.bias});
  }
}

void sum_rows(const Tensor&, const Matrix& matrix, const Matrix& out, bool accumulate) {
  cpu::sum_rows(matrix, out, accumulate);
}

Tensor table_on_device(const Tensor&, const Tensor& table) { return table; }

}  // namespace fusedops

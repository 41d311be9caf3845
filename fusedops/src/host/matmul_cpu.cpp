// Chooses between our product and torch's.
#include <fusedops/detail/cpu/gemm.h>
#include <fusedops/detail/cpu/pairs.h>
#include <fusedops/detail/host/matmul.h>

namespace fusedops {

bool torch_is_faster(const Matrix& a, const Matrix& b, const Matrix& c) {
  if (a.dtype != b.dtype || a.dtype != c.dtype || a.rows <= 8 || a.rows * b.rows * b.cols < (1 << 21)) {
    return false;
  }
#if defined(FUSEDOPS_BACKEND_AVX512)
  return a.dtype == DType::kBFloat16 && __builtin_cpu_supports("avx512bf16") && !cpu::multiplies_pairs(a.dtype);
#elif defined(FUSEDOPS_BACKEND_AVX2)
  return false;
#else
  return size_of(a.dtype) > 2;
#endif
}

void matmul(const torch::stable::Tensor& like, const Matrix& a, const Matrix& b, const Matrix& c,
            const MatmulOptions& options) {
  if (torch_is_faster(a, b, c)) {
    torch_matmul(like, a, b, c, options);
  } else {
    cpu::gemm(a, b, c, {options.accumulate, options.bias});
  }
}

void sum_rows(const torch::stable::Tensor&, const Matrix& matrix, const Matrix& out, bool accumulate) {
  cpu::sum_rows(matrix, out, accumulate);
}

}  // namespace fusedops

// Products through torch's mm.
#include <fusedops/detail/host/matmul.h>

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>
#include <torch/csrc/stable/ops.h>
#ifdef USE_CUDA
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cuda.h>
#endif

namespace fusedops {

using torch::stable::Tensor;

namespace {

Tensor tensor_of(const Tensor& like, const Matrix& matrix) {
  if (matrix.rows == 0 || matrix.cols == 0) {
    return allocate(like, {matrix.rows, matrix.cols}, matrix.dtype);
  }
  return torch::stable::from_blob(matrix.data, {matrix.rows, matrix.cols}, {matrix.row_stride, matrix.col_stride},
                                  like.device(), scalar_type_of(matrix.dtype));
}

// One-dimensional, since only then does addmm hand a bias to cuBLASLt's epilogue, and not copy it into every row.
Tensor vector_of(const Tensor& like, const Matrix& row) {
  return torch::stable::from_blob(row.data, {row.cols}, {row.col_stride}, like.device(), scalar_type_of(row.dtype));
}

// out = beta * addend + a @ b, all of one dtype. The dispatcher's stable interface cannot pass addmm's scalars.
void addmm(const Tensor& out, const Tensor& addend, double beta, const Tensor& a, const Tensor& b) {
#ifdef USE_CUDA
  const auto shim = out.is_cuda() ? aoti_torch_cuda_addmm_out : aoti_torch_cpu_addmm_out;
#else
  const auto shim = aoti_torch_cpu_addmm_out;
#endif
  TORCH_ERROR_CODE_CHECK(shim(out.get(), addend.get(), a.get(), b.get(), beta, 1.0));
}

// a @ b in float32, from half types.
Tensor wide_product(const Tensor& a, const Tensor& b) {
  const Tensor out = allocate(a, {a.size(0), b.size(1)}, DType::kFloat32);
#ifdef USE_CUDA
  if (a.is_cuda()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_cuda_mm_dtype_out(out.get(), a.get(), b.get(), aoti_torch_dtype_float32()));
    return out;
  }
#endif
  addmm(out, out, 0.0, torch::stable::to(a, out.scalar_type()), torch::stable::to(b, out.scalar_type()));
  return out;
}

// left + right, in the wider of their dtypes.
Tensor add(const Tensor& left, const Tensor& right) { return torch::stable::subtract(left, right, -1.0); }

}  // namespace

void torch_matmul(const Tensor& like, const Matrix& a, const Matrix& b, const Matrix& c, const MatmulOptions& options) {
  if (c.rows == 0 || c.cols == 0) {
    return;
  }
  const Tensor left = tensor_of(like, a);
  const Tensor right = tensor_of(like, b);
  Tensor out = tensor_of(like, c);
  std::optional<Tensor> addend;
  if (options.bias) {
    const Tensor bias = vector_of(like, options.bias);
    addend = options.accumulate ? add(out, bias) : bias;
  } else if (options.accumulate) {
    addend = out;
  }
#if defined(FUSEDOPS_BACKEND_CUDA) && !defined(USE_CUDA)
  // On the emulator. cuBLAS adds the addend last, but MKL may sum a narrow product on top of it, and so lose digits.
  if (addend && a.dtype == DType::kFloat32) {
    torch::stable::copy_(out, add(wide_product(left, right), *addend));
    return;
  }
#endif
  if (c.dtype == a.dtype) {
    addmm(out, addend.value_or(out), addend ? 1.0 : 0.0, left, right);
  } else {
    const Tensor product = wide_product(left, right);
    torch::stable::copy_(out, addend ? add(product, *addend) : product);
  }
}

}  // namespace fusedops

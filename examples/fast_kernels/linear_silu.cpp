// silu(x @ weight^T + bias), with the activation applied to each piece of the product while it is in cache.
#include <fusedops/cpu.h>
#include <fusedops/extension.h>

namespace cpu = fusedops::cpu;
using fusedops::Matrix, fusedops::Tensor;

Tensor linear_silu(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const int64_t rows = x.size(0);
  const int64_t depth = x.size(1);
  const int64_t cols = weight.size(0);
  Tensor out = fusedops::allocate(x, {rows, cols});
  FUSEDOPS_DISPATCH_FLOATING(x.scalar_type(), "linear_silu", [&] {
    using T = fusedops::Acc<scalar_t>;
    const auto silu = [](const cpu::Strip& strip) {
      for (int64_t row = 0; row < strip.sums.rows; ++row) {
        T* sums = strip.sums.at<T>(row);
        cpu::for_each_vector<T>(strip.sums.cols, [=](int64_t col, auto count) {
          const cpu::Vec<T> v = cpu::load(sums + col, count);
          cpu::store(sums + col, v * cpu::sigmoid(v), count);
        });
      }
    };
    cpu::gemm(Matrix::of(x.const_data_ptr<scalar_t>(), rows, depth, depth),
              Matrix::of(weight.const_data_ptr<scalar_t>(), cols, depth, depth).transposed(),
              Matrix::of(out.mutable_data_ptr<scalar_t>(), rows, cols, cols),
              {false, Matrix::of(bias.const_data_ptr<scalar_t>(), 1, cols, cols), silu});
  });
  return out;
}

FUSEDOPS_OP(linear_silu)
    .Inputs({"x: [R, K]", "weight: [N, K]", "bias: [N]"})
    .Outputs({"out: [R, N]"})
    .Cpu<linear_silu>();

// The softmax of softmax.cpp on a GPU: a block for each row, and 16 bytes for each thread at a time.
#include <fusedops/cuda.h>
#include <fusedops/extension.h>

namespace gpu = fusedops::cuda;
using fusedops::Tensor;

constexpr int kThreads = 256;

template <typename S>
__global__ void __launch_bounds__(kThreads) softmax_kernel(const S* x, S* out, int64_t cols) {
  using T = fusedops::Acc<S>;
  constexpr int kWidth = gpu::kVectorWidth<S>;
  x += blockIdx.x * cols;
  out += blockIdx.x * cols;
  const int64_t first = threadIdx.x * kWidth;
  T values[kWidth];

  T top = -INFINITY;
  for (int64_t col = first; col < cols; col += kThreads * kWidth) {
    gpu::load(values, x + col, cols - col);
    for (int i = 0; i < kWidth; ++i) {
      top = col + i < cols ? fmax(top, values[i]) : top;
    }
  }
  top = gpu::block_max(top, gpu::shared_memory<T>());

  T sum[1] = {};
  for (int64_t col = first; col < cols; col += kThreads * kWidth) {
    gpu::load(values, x + col, cols - col);
    for (int i = 0; i < kWidth; ++i) {
      sum[0] += col + i < cols ? exp(values[i] - top) : 0;
    }
  }
  gpu::block_sum(sum, gpu::shared_memory<T>());

  for (int64_t col = first; col < cols; col += kThreads * kWidth) {
    gpu::load(values, x + col, cols - col);
    for (int i = 0; i < kWidth; ++i) {
      values[i] = exp(values[i] - top) / sum[0];
    }
    gpu::store(out + col, values, cols - col);
  }
}

Tensor softmax_cuda(const Tensor& x) {
  Tensor out = fusedops::allocate(x);
  FUSEDOPS_DISPATCH_FLOATING(x.scalar_type(), "softmax", [&] {
    const size_t shared_bytes = kThreads / gpu::kWarpSize * sizeof(fusedops::Acc<scalar_t>);
    gpu::launch({"softmax", {x.size(0)}, kThreads, shared_bytes, fusedops::current_stream()}, softmax_kernel<scalar_t>,
                x.const_data_ptr<scalar_t>(), out.mutable_data_ptr<scalar_t>(), x.size(1));
  });
  return out;
}

FUSEDOPS_OP(softmax).Cuda<softmax_cuda>();

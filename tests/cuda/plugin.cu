// A plugin as a user would write it: plain CUDA, and none of the wrappers of the built-in kernels.
#include <fusedops/extension.h>

using fusedops::Grad, fusedops::Tensor;

constexpr int kThreads = 256;

__global__ void scale_kernel(const float* x, float factor, float* out, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < count) {
    out[index] = factor * x[index];
  }
}

Tensor scale(const Tensor& x, float factor) {
  Tensor out = torch::stable::empty_like(x);
  if (const int64_t count = x.numel(); count > 0) {
    const auto blocks = static_cast<unsigned>((count + kThreads - 1) / kThreads);
    scale_kernel<<<blocks, kThreads, 0, fusedops::current_stream()>>>(x.const_data_ptr<float>(), factor,
                                                                      out.mutable_data_ptr<float>(), count);
    const cudaError_t error = cudaGetLastError();
    STD_TORCH_CHECK(error == cudaSuccess, cudaGetErrorString(error));
  }
  return out;
}

FUSEDOPS_OP(scale).Inputs({"x: float32[...]"}).Outputs({"out: float32[...]"}).Attrs({"factor: float"}).Cuda<scale>();
FUSEDOPS_GRAD_OP(scale).Inputs({Grad("out")}).Outputs({Grad("x")}).Attrs({"factor: float"}).Cuda<scale>();

// Lets kernels take and return at::Tensor. ATen's ABI changes with each release, so a library that includes this
// header is tied to the torch that built it. Include it before any other torch header.
#pragma once

#include <fusedops/extension.h>

// ATen refuses to compile beside TORCH_TARGET_VERSION, which the stable headers have finished with.
#undef TORCH_FEATURE_VERSION
#undef TORCH_TARGET_VERSION
#define TORCH_FEATURE_VERSION TORCH_VERSION_2_11_0

#include <ATen/Config.h>

// Without -fopenmp, ATen's inline parallel_for would be silently serial: send it to torch's own thread pool.
#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
#define INTRA_OP_PARALLEL
namespace at::internal {
template <typename Body>
void invoke_parallel(int64_t begin, int64_t end, int64_t grain, const Body& body) {
  fusedops::parallel_for(begin, end, grain, body);
}
}  // namespace at::internal
#endif

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <torch/headeronly/version.h>

namespace fusedops::detail {

// A stable tensor handle points to an at::Tensor.
template <>
struct TensorCodec<at::Tensor> {
  static constexpr bool kKnown = true;
  static at::Tensor from_stable(const Tensor& tensor) { return *reinterpret_cast<at::Tensor*>(tensor.get()); }
  static Tensor to_stable(const at::Tensor& tensor) {
    return Tensor(reinterpret_cast<AtenTensorHandle>(new at::Tensor(tensor)));
  }
};

}  // namespace fusedops::detail

// The loader finds this text in the file, before a mismatched library could fail to link.
FUSEDOPS_EXPORT const char* fusedops_plugin_torch() { return "fusedops-plugin-torch=" TORCH_VERSION ";"; }

// What kernels use: the tensor type, threads and the CUDA stream.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#include <torch/headeronly/core/ScalarType.h>
#include <torch/headeronly/util/Exception.h>

#include <atomic>
#include <cmath>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include <fusedops/detail/shared/sizes.h>

namespace fusedops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// A kernel's optional last parameter. Where needs[i] is false, output i may be left undefined.
class Needs {
 public:
  explicit Needs(int64_t bits) : bits_(bits) {}
  bool operator[](size_t output) const { return output < 63 && (bits_ >> output & 1) != 0; }

 private:
  int64_t bits_;
};

// Runs body(chunk_begin, chunk_end) on torch's threads, in chunks of at least `grain`.
// Unlike torch::stable::parallel_for, it rethrows the body's own exception on every torch version.
template <typename Body>
void parallel_for(int64_t begin, int64_t end, int64_t grain, const Body& body) {
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  torch::stable::parallel_for(begin, end, grain, [&](int64_t chunk_begin, int64_t chunk_end) {
    try {
      body(chunk_begin, chunk_end);
    } catch (...) {
      if (!failed.exchange(true)) {
        error = std::current_exception();
      }
    }
  });
  if (error) {
    std::rethrow_exception(error);
  }
}

// torch's current stream on the current device; null in a library built without CUDA.
// In a .cu file it is a cudaStream_t, ready for a launch.
#ifdef __CUDACC__
using Stream = struct CUstream_st*;
#else
using Stream = void*;
#endif

static inline Stream current_stream() {
  void* stream = nullptr;
#ifdef USE_CUDA
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(-1, &stream));
#endif
  return static_cast<Stream>(stream);
}

namespace detail {

inline std::string dtype_name(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::Byte:
      return "uint8";
    case ScalarType::Char:
      return "int8";
    case ScalarType::Short:
      return "int16";
    case ScalarType::Int:
      return "int32";
    case ScalarType::Long:
      return "int64";
    case ScalarType::Half:
      return "float16";
    case ScalarType::Float:
      return "float32";
    case ScalarType::Double:
      return "float64";
    case ScalarType::ComplexFloat:
      return "complex64";
    case ScalarType::ComplexDouble:
      return "complex128";
    case ScalarType::Bool:
      return "bool";
    case ScalarType::BFloat16:
      return "bfloat16";
    default:
      return torch::headeronly::toString(dtype);
  }
}

}  // namespace detail
}  // namespace fusedops

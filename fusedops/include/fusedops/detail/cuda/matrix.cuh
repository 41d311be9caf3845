// Access to a Matrix whose dtype is known only at run time. A is the type that arithmetic runs in: double for a
// float64 matrix, float for the others. The branch on the dtype is uniform, and saves a kernel for each mix of dtypes.
#pragma once

#include <fusedops/detail/shared/matrix.h>
#include <fusedops/detail/cuda/access.cuh>

namespace fusedops::cuda {

// Calls body(pointer) with a pointer of the matrix's own type to element (row, col).
template <class A, class Body>
__device__ __forceinline__ void with_element(const Matrix& matrix, int64_t row, int64_t col, const Body& body) {
  if constexpr (std::is_same_v<A, double>) {
    body(matrix.at<double>(row, col));
  } else if (matrix.dtype == DType::kFloat32) {
    body(matrix.at<float>(row, col));
  } else if (matrix.dtype == DType::kBFloat16) {
    body(matrix.at<BFloat16>(row, col));
  } else {
    body(matrix.at<Float16>(row, col));
  }
}

template <class A>
__device__ __forceinline__ A load_element(const Matrix& matrix, int64_t row, int64_t col) {
  A value;
  with_element<A>(matrix, row, col, [&](const auto* element) { value = widen(*element); });
  return value;
}

template <class A>
__device__ __forceinline__ void store_element(const Matrix& matrix, int64_t row, int64_t col, A value) {
  with_element<A>(matrix, row, col,
                  [&](auto* element) { *element = narrow<std::remove_pointer_t<decltype(element)>>(value); });
}

// N neighbours in a contiguous row, on their way from memory. The constructor only starts the load, and `widen_to`
// waits for it, so that loads from several matrices overlap. Columns past the end, and an absent matrix, give zeros.
template <class A, int N>
class Fetch {
 public:
  __device__ __forceinline__ Fetch(const Matrix& matrix, int64_t row, int64_t col) : dtype_(matrix.dtype) {
    if (!matrix) {
      return;
    }
    if constexpr (std::is_same_v<A, float>) {
      if (dtype_ != DType::kFloat32) {
        const auto halves = load_packet<N>(matrix.at<Float16>(row) + col, matrix.cols - col);
#pragma unroll
        for (int i = 0; i < N / 2; ++i) {
          packet_.words[i] = __uint_as_float(halves.words[i]);
        }
        return;
      }
    }
    packet_ = load_packet<N>(matrix.at<A>(row) + col, matrix.cols - col);
  }

  __device__ __forceinline__ void widen_to(A (&values)[N]) const {
    if constexpr (std::is_same_v<A, float>) {
      if (dtype_ == DType::kBFloat16) {
        return widen_halves<BFloat16>(values);
      }
      if (dtype_ == DType::kFloat16) {
        return widen_halves<Float16>(values);
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = packet_[i];
    }
  }

 private:
  template <class T>
  __device__ __forceinline__ void widen_halves(float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = widen(T{static_cast<uint16_t>(__float_as_uint(packet_[i / 2]) >> (i % 2 * 16))});
    }
  }

  Packet<A, N> packet_ = {};
  DType dtype_;
};

// Stores those of N neighbours that lie within a contiguous row; none if the matrix is absent.
template <class A, int N>
__device__ __forceinline__ void store(const Matrix& matrix, int64_t row, int64_t col, const A (&values)[N]) {
  if (matrix) {
    with_element<A>(matrix, row, 0, [&](auto* start) { store(start + col, values, matrix.cols - col); });
  }
}

}  // namespace fusedops::cuda

// A block works on one row at a time. Up to 4096 columns, each thread holds one group in registers and the row is read
// once. A Wide kernel takes any width by fetching its groups again, from the L2 cache, for each pass over the row.
#pragma once

#include <algorithm>

#include <fusedops/detail/cuda/reduce.cuh>

#include <fusedops/detail/cuda/group.cuh>

namespace fusedops::cuda {

constexpr int kMaxRowThreads = 512;  // leaves a thread 128 registers
constexpr int kMaxRowSums = 4;

inline int row_threads(int64_t cols) {
  return static_cast<int>(std::min<int64_t>(round_up(ceil_div(cols, kGroup), kWarpSize), kMaxRowThreads));
}

inline size_t row_shared_bytes(const Matrix& matrix) {
  return kMaxRowThreads / kWarpSize * kMaxRowSums * size_of(acc_dtype(matrix.dtype));
}

// Calls body(A{}, std::bool_constant<Wide>{}). float64 is bound by arithmetic, and needs no kernel of its own for rows
// that fit.
template <class Body>
void dispatch_row_kernel(const Matrix& matrix, const Body& body) {
  if (matrix.dtype == DType::kFloat64) {
    body(double{}, std::true_type{});
  } else if (matrix.cols > kMaxRowThreads * kGroup) {
    body(float{}, std::true_type{});
  } else {
    body(float{}, std::false_type{});
  }
}

// Calls body(col) for each of this thread's groups.
template <bool Wide, class Body>
__device__ __forceinline__ void for_each_group(int64_t cols, const Body& body) {
  if constexpr (Wide) {
    for (int64_t col = threadIdx.x * kGroup; col < cols; col += blockDim.x * kGroup) {
      body(col);
    }
  } else if (threadIdx.x * kGroup < cols) {
    body(int64_t{threadIdx.x * kGroup});
  }
}

// Returns pass(body), which calls body(col) on each of this thread's groups with fetch(col) done for that group.
template <bool Wide, class FetchGroup>
__device__ __forceinline__ auto passes_over_row(int64_t cols, const FetchGroup& fetch) {
  if constexpr (!Wide) {
    for_each_group<false>(cols, fetch);
  }
  return [cols, &fetch](const auto& body) {
    for_each_group<Wide>(cols, [&](int64_t col) {
      if (Wide) {
        fetch(col);
      }
      body(col);
    });
  };
}

// A row's statistics in two passes. The second also sums the deviations, which corrects the rounding of the first
// pass's mean: in float32 that matters from a mean of a few hundred times the spread.
template <class A>
struct RowNorm {
  A inverse_cols = 0;
  A rough_mean = 0;
  A correction = 0;
  A inverse_deviation = 1;

  __device__ __forceinline__ A mean(A sum) const { return sum * inverse_cols; }

  // `values` is where each pass leaves a group.
  template <class Pass>
  __device__ __forceinline__ void find_rough_mean(const Pass& pass, const A (&values)[kGroup], int64_t cols) {
    A sum[1] = {};
    pass([&](int64_t) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        sum[0] += values[i];
      }
    });
    cuda::block_sum(sum, cuda::shared_memory<A>());
    inverse_cols = 1 / static_cast<A>(cols);
    // nvcc could fuse a product into some later subtractions and not others, which would then disagree on the mean.
    rough_mean = sum[0] / static_cast<A>(cols);
  }

  // Zero past the end of the row.
  __device__ __forceinline__ A deviation(A value, bool inside) const { return inside ? value - rough_mean : A{0}; }

  __device__ __forceinline__ void set_spread(A deviations, A squares, double epsilon) {
    correction = mean(deviations);
    const A variance = mean(squares) - correction * correction;
    inverse_deviation = rsqrt((variance < 0 ? A{0} : variance) + static_cast<A>(epsilon));
  }

  __device__ __forceinline__ A normalise(A value) const {
    return (value - rough_mean - correction) * inverse_deviation;
  }
};

// Multiplies a group by the norm's scale, if it has one.
template <class A>
__device__ __forceinline__ void apply_scale(A (&values)[kGroup], const Matrix& scale, int64_t col) {
  if (scale) {
    A factors[kGroup];
    cuda::Fetch<A, kGroup>(scale, 0, col).widen_to(factors);
    multiply(values, factors);
  }
}

template <class A>
__device__ __forceinline__ void add(A (&values)[kGroup], const cuda::Fetch<A, kGroup>& fetch) {
  A terms[kGroup];
  fetch.widen_to(terms);
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    values[i] += terms[i];
  }
}

}  // namespace fusedops::cuda

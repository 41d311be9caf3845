// A block works on one row at a time, and a thread on groups of 8 neighbouring columns. It keeps its first group in
// registers, so a row of up to 4096 columns is read once. Further groups are fetched again, from the cache.
#include <algorithm>

#include <fusedops/cuda.h>
#include <fusedops/detail/cuda/sum_rows.h>
#include <fusedops/detail/cuda/group.cuh>

#include "ops/rms_norm/kernels.h"

namespace fusedops::rms_norm {
namespace {

using namespace cuda;

constexpr int kMaxThreads = 512;       // leaves a thread 128 registers
constexpr int kResidentThreads = 768;  // a multiprocessor has registers for as many in the backward, at about 80 each
constexpr int kMinRowsPerBlock = 2;    // with fewer, the partial sums would be most of the traffic
constexpr size_t kSharedBytes = kMaxThreads / kWarpSize * 2 * sizeof(double);

// Zeros past the end of the row. The forward pass has no `grad`.
template <class A>
struct Group {
  __device__ __forceinline__ Group(const Norm& norm, const Matrix& grad_out, int64_t row, int64_t col) {
    const Fetch<A, kGroup> inputs(norm.input, row, col);
    const Fetch<A, kGroup> grads(grad_out, row, col);
    const Fetch<A, kGroup> weights(norm.weight, 0, col);
    inputs.widen_to(input);
    grads.widen_to(grad);
    weights.widen_to(weight);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      weight[i] = norm.weight ? weight[i] : A{1};
    }
  }

  A input[kGroup];
  A grad[kGroup];
  A weight[kGroup];
};

__device__ __forceinline__ int64_t first_col() { return threadIdx.x * kGroup; }

// Calls body(col) for each of this thread's groups after its first.
template <class Body>
__device__ __forceinline__ void for_further_groups(int64_t cols, const Body& body) {
#pragma unroll 1
  for (int64_t col = first_col() + blockDim.x * kGroup; col < cols; col += blockDim.x * kGroup) {
    body(col);
  }
}

template <class A>
__device__ __forceinline__ A inverse_rms(const Norm& norm, A squares) {
  return rsqrt(squares / static_cast<A>(norm.input.cols) + static_cast<A>(norm.eps));
}

template <class A>
__global__ void __launch_bounds__(kMaxThreads)
    normalize_kernel(const __grid_constant__ Norm norm, const __grid_constant__ Matrix out) {
  for (int64_t row = blockIdx.x; row < out.rows; row += gridDim.x) {
    const auto fetch = [&](int64_t col) { return Group<A>(norm, {}, row, col); };
    A squares[1] = {};
    const auto measure = [&](const Group<A>& group) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        squares[0] += group.input[i] * group.input[i];
      }
    };
    const Group<A> first = fetch(first_col());
    measure(first);
    for_further_groups(out.cols, [&](int64_t col) { measure(fetch(col)); });
    block_sum(squares, shared_memory<A>());

    const A scale = inverse_rms(norm, squares[0]);
    const auto write = [&](const Group<A>& group, int64_t col) {
      A values[kGroup];
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        values[i] = group.input[i] * scale * group.weight[i];
      }
      store(out, row, col, values);
    };
    write(first, first_col());
    for_further_groups(out.cols, [&](int64_t col) { write(fetch(col), col); });
  }
}

// One wave of blocks strides over the rows. Each leaves its sums for the weight's gradient in its row of `partials`,
// which unlike atomics gives the same bits every time.
template <class A>
__global__ void __launch_bounds__(kMaxThreads)
    normalize_grad_kernel(const __grid_constant__ Norm norm, const __grid_constant__ NormGrads grads,
                          const __grid_constant__ Matrix partials) {
  const int64_t cols = norm.input.cols;
  A first_sums[kGroup] = {};
  for (int64_t row = blockIdx.x; row < norm.input.rows; row += gridDim.x) {
    const auto fetch = [&](int64_t col) { return Group<A>(norm, grads.grad_out, row, col); };
    A totals[2] = {};
    const auto measure = [&](const Group<A>& group) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        totals[0] += group.input[i] * group.input[i];
        totals[1] += group.grad[i] * group.weight[i] * group.input[i];
      }
    };
    const Group<A> first = fetch(first_col());
    measure(first);
    for_further_groups(cols, [&](int64_t col) { measure(fetch(col)); });
    block_sum(totals, shared_memory<A>());

    const A scale = inverse_rms(norm, totals[0]);
    const A projection = totals[1] / static_cast<A>(cols) * scale;
    const auto write = [&](const Group<A>& group, int64_t col, A(&sums)[kGroup]) {
      A values[kGroup];
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const A normal = group.input[i] * scale;
        values[i] = (group.grad[i] * group.weight[i] - normal * projection) * scale;
        sums[i] += group.grad[i] * normal;
      }
      store(grads.grad_input, row, col, values);
    };
    write(first, first_col(), first_sums);
    for_further_groups(cols, [&](int64_t col) {
      A sums[kGroup] = {};
      if (partials && row != blockIdx.x) {
        load(sums, partials.at<A>(blockIdx.x) + col);
      }
      write(fetch(col), col, sums);
      if (partials) {
        store(partials.at<A>(blockIdx.x) + col, sums);
      }
    });
  }
  if (partials && first_col() < cols) {
    store(partials.at<A>(blockIdx.x) + first_col(), first_sums);
  }
}

int row_threads(int64_t cols) {
  return static_cast<int>(std::min<int64_t>(round_up(ceil_div(cols, kGroup), kWarpSize), kMaxThreads));
}

int64_t grad_blocks(const Matrix& grad_out) {
  const int64_t wave = device_limits().multiprocessors * (kResidentThreads / row_threads(grad_out.cols));
  return std::min(wave, ceil_div(grad_out.rows, kMinRowsPerBlock));
}

}  // namespace

void normalize(const Norm& norm, const Matrix& out, void* stream) {
  const Launch spec{"rms_norm", {std::min(out.rows, kMaxGridX)}, row_threads(out.cols), kSharedBytes, stream};
  dispatch_acc(out.dtype, [&](auto zero) { launch(spec, normalize_kernel<decltype(zero)>, norm, out); });
}

int64_t workspace_bytes(const NormGrads& grads) {
  return grads.grad_weight ? bytes_of(partial_sums(grads.grad_out, grad_blocks(grads.grad_out))) : 0;
}

void normalize_grad(const Norm& norm, const NormGrads& grads, void* workspace, void* stream) {
  Matrix partials = partial_sums(grads.grad_out, grad_blocks(grads.grad_out));
  partials.data = workspace;
  const Launch spec{"rms_norm_grad", {partials.rows}, row_threads(partials.cols), kSharedBytes, stream};
  dispatch_acc(partials.dtype,
               [&](auto zero) { launch(spec, normalize_grad_kernel<decltype(zero)>, norm, grads, partials); });
  if (grads.grad_weight) {
    sum_few_rows({{{partials, grads.grad_weight}}}, stream);
  }
}

}  // namespace fusedops::rms_norm

// A block works on one row at a time, and a thread on groups of 8 neighbouring logits. The forward reads a row once:
// each thread keeps a running maximum, and rescales its sum when that rises. Smoothing reads it a second time.
#include <algorithm>
#include <cassert>
#include <cfloat>

#include <fusedops/cuda.h>
#include <fusedops/detail/cuda/group.cuh>

#include "ops/cross_entropy/kernels.h"

namespace fusedops::cross_entropy {
namespace {

using namespace cuda;

constexpr int kMaxThreads = 512;
constexpr size_t kSharedBytes = kMaxThreads / kWarpSize * 2 * sizeof(double);

// Calls body(values, col, count) for each of this thread's groups. They are cut at the multiples of 16 bytes in memory,
// so that a vocabulary of an odd size is read in whole vectors too.
template <class A, class Body>
__device__ __forceinline__ void for_each_group(const Matrix& logits, int64_t row, const Body& body) {
  const int misaligned_bytes = reinterpret_cast<uintptr_t>(logits.row_range(row, 1).data) % kVectorBytes;
  const int shift = misaligned_bytes / static_cast<int>(size_of(logits.dtype));
#pragma unroll 1
  for (int64_t start = static_cast<int>(threadIdx.x) * kGroup - shift; start < logits.cols;
       start += blockDim.x * kGroup) {
    const int64_t col = max(start, int64_t{0});
    const int count = static_cast<int>(min(start + kGroup, logits.cols) - col);
    A values[kGroup];
    Fetch<A, kGroup>(logits.block(row, col, 1, count), 0, 0).widen_to(values);
    body(values, col, count);
  }
}

// As torch's kernel does, this stops the GPU at a target out of range: telling the host would mean waiting for it.
// There is one block. Told so, ptxas does not spill to make room for more.
template <class A>
__global__ void __launch_bounds__(kMaxThreads, 1) weigh_kernel(const __grid_constant__ Criterion criterion) {
  double sums[2] = {};
  for (int64_t row = threadIdx.x; row < criterion.rows; row += blockDim.x) {
    if (!criterion.ignores(row)) {
      const int64_t target = criterion.targets[row];
      assert(target >= 0 && target < criterion.classes && "cross_entropy: a target is out of bounds");
      sums[0] += criterion.weight_of<A>(target);
    }
  }
  for (int64_t index = threadIdx.x; criterion.smoothing > 0 && index < criterion.classes; index += blockDim.x) {
    sums[1] += criterion.weight_of<A>(index);
  }
  block_sum(sums, shared_memory<double>());
  if (threadIdx.x == 0) {
    *criterion.totals = {criterion.mean ? sums[0] : 1.0, sums[1]};
  }
}

template <class A>
__device__ __forceinline__ Softmax<A> softmax_of(const Matrix& logits, int64_t row) {
  A most = std::is_same_v<A, double> ? A(-DBL_MAX) : A(-FLT_MAX);  // finite, so that a group of -inf adds zeros
  A sum[1] = {};
  for_each_group<A>(logits, row, [&](const A(&values)[kGroup], int64_t, int count) {
    const A before = most;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      most = i < count ? fmax(most, values[i]) : most;
    }
    A added = 0;
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      added += i < count ? fast_exp(values[i] - most) : A{0};
    }
    sum[0] = sum[0] * fast_exp(before - most) + added;
  });
  const A row_most = block_max(most, shared_memory<A>());
  sum[0] *= fast_exp(most - row_most);
  block_sum(sum, shared_memory<A>());
  return {row_most, sum[0]};
}

// The sum of weight * (most - row), for smoothing.
template <class A>
__device__ __forceinline__ A weighted_gaps(const Criterion& criterion, const Matrix& logits, int64_t row, A most) {
  A sum[1] = {};
  for_each_group<A>(logits, row, [&](const A(&values)[kGroup], int64_t col, int count) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      sum[0] += i < count ? criterion.weight_of<A>(col + i) * (most - values[i]) : A{0};
    }
  });
  block_sum(sum, shared_memory<A>());
  return sum[0];
}

template <class A>
__global__ void __launch_bounds__(kMaxThreads)
    row_losses_kernel(const __grid_constant__ Criterion criterion, const __grid_constant__ Matrix logits,
                      Softmax<A>* softmaxes, A* losses) {
  for (int64_t row = blockIdx.x; row < logits.rows; row += gridDim.x) {
    Softmax<A> softmax = {};
    A loss = 0;
    if (!criterion.ignores(row)) {
      softmax = softmax_of<A>(logits, row);
      const A gaps = criterion.smoothing > 0 ? weighted_gaps(criterion, logits, row, softmax.most) : A{0};
      const A gap = softmax.most - load_element<A>(logits, row, criterion.targets[row]);
      const RowWeights<A> q = criterion.row_weights<A>(row);
      loss = q.total * log(softmax.sum) + q.on_target * gap + q.spread * gaps;
    }
    if (threadIdx.x == 0) {
      softmaxes[row] = softmax;
      losses[row] = loss;
    }
  }
}

template <class A>
__global__ void __launch_bounds__(kMaxThreads)
    reduce_kernel(const A* losses, int64_t rows, const Totals* totals, A* out) {
  double sum[1] = {};
  for (int64_t row = threadIdx.x; row < rows; row += blockDim.x) {
    sum[0] += losses[row];
  }
  block_sum(sum, shared_memory<double>());
  if (threadIdx.x == 0) {
    *out = static_cast<A>(sum[0] / totals->divisor);
  }
}

template <class A>
__global__ void __launch_bounds__(kMaxThreads)
    logit_grads_kernel(const __grid_constant__ Criterion criterion, const __grid_constant__ Matrix logits,
                       const Softmax<A>* softmaxes, const __grid_constant__ Matrix upstream,
                       const __grid_constant__ Matrix grad) {
  for (int64_t row = blockIdx.x; row < logits.rows; row += gridDim.x) {
    if (!criterion.has_grad<A>(row, upstream)) {
      const A zeros[kGroup] = {};
      for (int64_t col = threadIdx.x * kGroup; col < grad.cols; col += blockDim.x * kGroup) {
        store(grad, row, col, zeros);
      }
      continue;
    }
    const int64_t target = criterion.targets[row];
    const Softmax<A> softmax = softmaxes[row];
    const RowWeights<A> q = criterion.grad_weights<A>(row, upstream);
    const A factor = q.total / softmax.sum;
    const bool weighs_spread = criterion.weight && criterion.smoothing > 0;
    for_each_group<A>(logits, row, [&](A(&values)[kGroup], int64_t col, int count) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const A spread = weighs_spread && i < count ? q.spread * criterion.weight_of<A>(col + i) : q.spread;
        values[i] = fast_exp(values[i] - softmax.most) * factor - spread - (target - col == i ? q.on_target : A{0});
      }
      store(grad.block(row, col, 1, count), 0, 0, values);
    });
  }
}

int threads_for(int64_t items) {
  return static_cast<int>(std::clamp<int64_t>(round_up(items, kWarpSize), kWarpSize, kMaxThreads));
}

Launch row_launch(const char* name, const Matrix& logits, void* stream) {
  return {name, {std::min(logits.rows, kMaxGridX)}, threads_for(ceil_div(logits.cols, kGroup)), kSharedBytes, stream};
}

}  // namespace

void weigh(const Criterion& criterion, void* stream) {
  const int threads = threads_for(std::max(criterion.rows, criterion.smoothing > 0 ? criterion.classes : 0));
  const Launch spec{"cross_entropy_weigh", {1}, threads, kSharedBytes, stream};
  dispatch_acc(criterion.dtype, [&](auto zero) { launch(spec, weigh_kernel<decltype(zero)>, criterion); });
}

void row_losses(const Criterion& criterion, const Matrix& logits, const Matrix& softmaxes, const Matrix& losses,
                void* stream) {
  dispatch_acc(criterion.dtype, [&](auto zero) {
    using A = decltype(zero);
    launch(row_launch("cross_entropy", logits, stream), row_losses_kernel<A>, criterion, logits,
           static_cast<Softmax<A>*>(softmaxes.data), losses.at<A>(0));
  });
}

void reduce(const Criterion& criterion, const Matrix& losses, void* out, void* stream) {
  const Launch spec{"cross_entropy_reduce", {1}, threads_for(losses.rows), kSharedBytes, stream};
  dispatch_acc(criterion.dtype, [&](auto zero) {
    using A = decltype(zero);
    launch(spec, reduce_kernel<A>, losses.at<A>(0), losses.rows, criterion.totals, static_cast<A*>(out));
  });
}

void logit_grads(const Criterion& criterion, const Matrix& logits, const Matrix& softmaxes, const Matrix& upstream,
                 const Matrix& grad, void* stream) {
  dispatch_acc(criterion.dtype, [&](auto zero) {
    using A = decltype(zero);
    launch(row_launch("cross_entropy_grad", logits, stream), logit_grads_kernel<A>, criterion, logits,
           static_cast<const Softmax<A>*>(softmaxes.data), upstream, grad);
  });
}

}  // namespace fusedops::cross_entropy

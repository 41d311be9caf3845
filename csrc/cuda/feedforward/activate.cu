// hidden = dropout(activation(product)), and its gradient, in one pass over [rows, F] each.
//
// A block owns 256 columns, a group to a lane, and its warps stride over the rows. In the gradient a thread
// keeps its columns' sums in registers, which meet first in shared memory and then in a second launch.
#include <algorithm>

#include <fusedops/detail/cuda/sum_rows.h>
#include <fusedops/detail/cuda/launch.cuh>
#include <fusedops/detail/cuda/reduce.cuh>

#include <fusedops/detail/elementwise/activations.h>
#include <fusedops/detail/cuda/group.cuh>

#include "ops/feedforward/kernels.h"

namespace fusedops::feedforward {
namespace {

using namespace cuda;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileCols = kWarpSize * kGroup;
static_assert(kTileCols == kThreads, "the sums give each thread one column");

// The grid is one wave of resident blocks. In a half type, 4 blocks leave a thread 64 registers and 3 leave it 80.
template <class T, bool Gradient>
constexpr int kResidentBlocks = sizeof(T) == 8 ? 1 : (sizeof(T) == 2 ? 4 : 3) - Gradient;

template <Activation Kind, class T, class A>
__device__ __forceinline__ void apply_as(A (&values)[kGroup], A (&grads)[kGroup]) {
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    const auto [value, slope] = evaluate<Kind, T>(values[i]);
    values[i] = value;
    // relu selects where the others multiply, so that a NaN gradient stops at a unit that is off.
    grads[i] = Kind != Activation::kRelu ? grads[i] * slope : slope == 0 ? A{0} : grads[i];
  }
}

// Replaces `values` with the activation's, and `grads` with the gradient of its argument.
template <class T, class A>
__device__ __forceinline__ void apply(Activation activation, A (&values)[kGroup], A (&grads)[kGroup]) {
  dispatch_activation(activation, [&](auto kind) { apply_as<decltype(kind)::value, T>(values, grads); });
}

template <class T, bool Gradient>
__global__ void __launch_bounds__(kThreads, (kResidentBlocks<T, Gradient>))
    activate_kernel(const __grid_constant__ ActivateArgs args, T* grad, const __grid_constant__ Matrix partial) {
  using A = Acc<T>;
  const int64_t rows = args.product.rows;
  const int64_t cols = args.product.cols;
  const int64_t col = int64_t{blockIdx.x} * kTileCols + lane_index() * kGroup;
  const int count = static_cast<int>(min(cols - col, int64_t{kGroup}));
  const T* product = static_cast<const T*>(args.product.data);
  T* hidden = static_cast<T*>(args.hidden.data);
  const Dropper<A> dropper(args.dropout);
  A sums[kGroup] = {};

  for (int64_t row = blockIdx.y * kWarps + warp_index(); row < rows && count > 0; row += gridDim.y * kWarps) {
    const int64_t offset = row * cols + col;
    const auto products = load_packet<kGroup>(product + offset, count);
    const auto upstream = Gradient ? load_packet<kGroup>(grad + offset, count) : Packet<T, kGroup>{};
    A factors[kGroup];
    A values[kGroup];
    A grads[kGroup];
    dropper.factors(factors, row, col);  // The generator runs while the loads are in flight.
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      values[i] = products[i];
      grads[i] = upstream[i] * factors[i];
    }
    apply<T>(args.activation, values, grads);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      values[i] *= factors[i];
      sums[i] += grads[i];
    }
    if (hidden != nullptr) {
      store(hidden + offset, values, count);
    }
    if constexpr (Gradient) {
      store(grad + offset, grads, count);
    }
  }

  if constexpr (Gradient) {
    if (partial) {
      A* warp_sums = shared_memory<A>();  // [kWarps, kTileCols]
      store(warp_sums + threadIdx.x * kGroup, sums);
      __syncthreads();
      A total = 0;
      for (int warp = 0; warp < kWarps; ++warp) {
        total += warp_sums[warp * kTileCols + threadIdx.x];
      }
      const int64_t own_col = int64_t{blockIdx.x} * kTileCols + threadIdx.x;
      if (own_col < cols) {
        *partial.at<A>(blockIdx.y, own_col) = total;
      }
    }
  }
}

template <bool Gradient>
Grid grid_for(const Matrix& product) {
  const int resident =
      dispatch_dtype(product.dtype, [](auto zero) { return kResidentBlocks<decltype(zero), Gradient>; });
  const int64_t tiles = ceil_div(product.cols, kTileCols);
  return {tiles,
          std::clamp<int64_t>(device_limits().multiprocessors * resident / tiles, 1, ceil_div(product.rows, kWarps))};
}

template <bool Gradient>
void launch_activate(const ActivateArgs& args, const Grid& grid, void* grad, const Matrix& partial, void* stream) {
  dispatch_dtype(args.product.dtype, [&](auto zero) {
    using T = decltype(zero);
    const size_t shared_bytes = partial ? kWarps * kTileCols * sizeof(Acc<T>) : 0;
    launch({Gradient ? "activate_grad" : "activate", grid, kThreads, shared_bytes, stream},
           activate_kernel<T, Gradient>, args, static_cast<T*>(grad), partial);
  });
}

}  // namespace

void activate(const ActivateArgs& args, void* stream) {
  launch_activate<false>(args, grid_for<false>(args.product), nullptr, {}, stream);
}

size_t workspace_bytes(const ActivateGradArgs& args) {
  return args.grad_bias ? bytes_of(partial_sums(args.grad, grid_for<true>(args.grad).y)) : 0;
}

void activate_grad(const ActivateGradArgs& args, void* workspace, void* stream) {
  const Grid grid = grid_for<true>(args.grad);
  Matrix partial = partial_sums(args.grad, grid.y);
  partial.data = args.grad_bias ? workspace : nullptr;
  launch_activate<true>(args.forward, grid, args.grad.data, partial, stream);
  sum_few_rows({{{partial, args.grad_bias}}}, stream);
}

// The products are torch's.
bool try_fused(const Mlp&, const Matrix&) { return false; }
bool try_fused(const Mlp&, const MlpGrads&) { return false; }

}  // namespace fusedops::feedforward

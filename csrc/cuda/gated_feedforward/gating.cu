// hidden = dropout(activation(gate) * up), and its derivative, in one pass over [rows, F] each.
//
// A block owns 256 columns, a group to a lane, and its warps stride over the rows.
#include <algorithm>

#include <fusedops/detail/elementwise/activations.h>
#include <fusedops/detail/cuda/group.cuh>
#include <fusedops/detail/cuda/launch.cuh>
#include <fusedops/detail/cuda/reduce.cuh>

#include "ops/gated_feedforward/kernels.h"

namespace fusedops::gated_feedforward {
namespace {

using namespace cuda;

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileCols = kWarpSize * kGroup;
// A few waves, so that the last one leaves little of the GPU idle.
constexpr int kBlocksPerMultiprocessor = 16;

template <class T, bool Backward>
__global__ void __launch_bounds__(kThreads) gating_kernel(const __grid_constant__ Gating args) {
  using A = Acc<T>;
  const int64_t col = int64_t{blockIdx.x} * kTileCols + lane_index() * kGroup;
  const int count = static_cast<int>(min(args.gate.cols - col, int64_t{kGroup}));
  const Dropper<A> dropper(args.dropout);

  for (int64_t row = blockIdx.y * kWarps + warp_index(); row < args.gate.rows && count > 0; row += gridDim.y * kWarps) {
    const auto gates = load_packet<kGroup>(args.gate.at<const T>(row, col), count);
    const auto ups = load_packet<kGroup>(args.up.at<const T>(row, col), count);
    const auto upstream = Backward ? load_packet<kGroup>(args.grad.at<const T>(row, col), count) : Packet<T, kGroup>{};
    A factors[kGroup];
    A hidden[kGroup];
    A grad_gate[kGroup];
    A grad_up[kGroup];
    dropper.factors(factors, row, col);  // The generator runs while the loads are in flight.
    dispatch_activation(args.activation, [&](auto kind) {
      constexpr Activation kKind = decltype(kind)::value;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const auto [value, slope] = evaluate<kKind, T>(A{gates[i]});
        const A grad = upstream[i] * factors[i];
        hidden[i] = value * ups[i] * factors[i];
        grad_up[i] = grad * value;
        // relu selects where the others multiply, so that a NaN gradient stops at a unit that is off.
        grad_gate[i] = kKind == Activation::kRelu && slope == 0 ? A{0} : grad * ups[i] * slope;
      }
    });
    if (args.hidden) {
      store(args.hidden.at<T>(row, col), hidden, count);
    }
    if constexpr (Backward) {
      store(args.grad.at<T>(row, col), grad_gate, count);
      store(args.grad_up.at<T>(row, col), grad_up, count);
    }
  }
}

}  // namespace

void run(const Gating& gating, void* stream) {
  const int64_t tiles = ceil_div(gating.gate.cols, kTileCols);
  const int64_t blocks = device_limits().multiprocessors * kBlocksPerMultiprocessor;
  const Grid grid = {tiles, std::clamp<int64_t>(blocks / tiles, 1, ceil_div(gating.gate.rows, kWarps))};
  dispatch_dtype(gating.gate.dtype, [&](auto zero) {
    using T = decltype(zero);
    launch({"gating", grid, kThreads, 0, stream}, gating.grad ? gating_kernel<T, true> : gating_kernel<T, false>,
           gating);
  });
}

// The products are torch's, and fastest whole.
bool try_after_product(const Matrix&, const Matrix&, const Matrix&, const Gating&) { return false; }
int64_t chunk_rows(const Matrix& gate) { return gate.rows; }

}  // namespace fusedops::gated_feedforward

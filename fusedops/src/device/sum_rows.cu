// Block (x, y, z) sums 32 columns of sum z, over share y of the rows, into row y of its output. A lane owns a column,
// so reads are coalesced; the warps split the rows and meet in shared memory, in a fixed order.
#include <fusedops/detail/cuda/sum_rows.h>

#include <algorithm>

#include <fusedops/detail/cuda/launch.cuh>
#include <fusedops/detail/cuda/matrix.cuh>
#include <fusedops/detail/cuda/reduce.cuh>

namespace fusedops::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocksPerMultiprocessor = 2;  // resident at up to 64 registers a thread
constexpr int kLoadsInFlight = 8;
constexpr int kMinRowsPerBlock = 4 * kWarps * kLoadsInFlight;  // below this a second launch costs more than it saves

template <class A>
__global__ void __launch_bounds__(kThreads) sum_rows_kernel(const __grid_constant__ RowSums all) {
  const RowSum& sum = all.each[blockIdx.z];
  const int64_t col = int64_t{blockIdx.x} * kWarpSize + lane_index();
  const int64_t first_row = blockIdx.y * kWarps + warp_index();
  const int64_t row_step = gridDim.y * kWarps;
  A total = 0;
  if (col < sum.x.cols) {
    with_element<A>(sum.x, 0, col, [&](const auto* column) {
      for (int64_t row = first_row; row < sum.x.rows; row += kLoadsInFlight * row_step) {
        std::decay_t<decltype(*column)> values[kLoadsInFlight] = {};
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          if (row + i * row_step < sum.x.rows) {
            values[i] = column[(row + i * row_step) * sum.x.row_stride];
          }
        }
        A batch = 0;
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          batch += widen(values[i]);
        }
        total += batch;
      }
    });
  }
  A* totals = shared_memory<A>();
  totals[threadIdx.x] = total;
  __syncthreads();
  if (warp_index() == 0 && col < sum.x.cols) {
    for (int warp = 1; warp < kWarps; ++warp) {
      total += totals[warp * kWarpSize + lane_index()];
    }
    store_element(sum.out, blockIdx.y, col, sum.accumulate ? total + load_element<A>(sum.out, blockIdx.y, col) : total);
  }
}

void launch_sums(const RowSums& all, int count, int64_t shares, void* stream) {
  const Matrix& x = all.each[0].x;
  dispatch_acc(x.dtype, [&](auto zero) {
    const Grid grid{ceil_div(x.cols, kWarpSize), shares, count};
    launch({"sum_rows", grid, kThreads, kThreads * sizeof(zero), stream}, sum_rows_kernel<decltype(zero)>, all);
  });
}

int64_t share_count(const Matrix& x) {
  const int64_t blocks = device_limits().multiprocessors * kBlocksPerMultiprocessor;
  return std::min(x.rows / kMinRowsPerBlock, blocks / std::max<int64_t>(1, ceil_div(x.cols, kWarpSize)));
}

}  // namespace

void sum_few_rows(const RowSums& sums, void* stream) {
  RowSums all;
  int count = 0;
  for (const RowSum& sum : sums.each) {
    if (sum.out) {
      all.each[count++] = sum;
    }
  }
  launch_sums(all, count, 1, stream);
}

size_t sum_rows_workspace_bytes(const Matrix& x) {
  const int64_t shares = share_count(x);
  return shares > 1 ? shares * x.cols * size_of(acc_dtype(x.dtype)) : 0;
}

void sum_rows(const RowSum& sum, void* workspace, void* stream) {
  const int64_t shares = share_count(sum.x);
  if (shares <= 1) {
    return sum_few_rows({{sum}}, stream);
  }
  const Matrix partial{workspace, acc_dtype(sum.x.dtype), shares, sum.x.cols, sum.x.cols};
  launch_sums({{{sum.x, partial}}}, 1, shares, stream);
  sum_few_rows({{{partial, sum.out, sum.accumulate}}}, stream);
}

}  // namespace fusedops::cuda

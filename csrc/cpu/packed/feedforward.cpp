// The feed-forward, a block of rows at a time, so that the hidden layer stays in cache between its two products.
#include <fusedops/detail/cpu/threads.h>
#include <fusedops/detail/elementwise/activations.h>

#include "cpu/packed/block.h"
#include "ops/packed/kernels.h"

namespace fusedops::packed {
namespace {

using namespace cpu;

// Enough to hide the reading of the weights. With fewer for each, the threads share each product instead.
constexpr int64_t kBlockRows = 96;

// sums = activation(sums) * gated, where `gated` is optional.
template <Activation Kind>
__attribute__((flatten)) void activate(const Matrix& sums, const Matrix& gated) {
  for (int64_t row = 0; row < sums.rows; ++row) {
    float* const values = sums.at<float>(row);
    const float* const factors = gated ? gated.at<float>(row) : nullptr;
    for_each_bundle<float>(sums.cols, [=](int64_t col, auto count) __attribute__((always_inline)) {
      const auto value = evaluate<Kind>(load(values + col, count)).value;
      store(values + col, factors ? value * load(factors + col, count) : value, count);
    });
  }
}

void run_rows(const FeedForward& args, const Matrix& input, const Matrix& out) {
  const bool norm_before = args.norm.enabled && args.norm_first;
  const bool norm_after = args.norm.enabled && !args.norm_first;
  const int64_t width = args.first.weight.outputs;
  const Block normalised(input.dtype, norm_before ? input.rows : 0, input.cols);
  const Block gated(DType::kFloat32, args.up ? input.rows : 0, width);
  const Block hidden(input.dtype, input.rows, width);
  if (norm_before) {
    add_norm({input, {}, {}, {}, args.norm, {}, normalised.matrix}, nullptr);
  }
  const Matrix& x = norm_before ? normalised.matrix : input;
  if (args.up) {
    gemm(x, args.up->weight, gated.matrix, {false, args.up->bias});
  }
  const auto epilogue = [&](const Strip& strip) {
    const Matrix factors = gated.matrix.block(strip.row, strip.col, strip.sums.rows, strip.sums.cols);
    dispatch_activation(args.activation, [&](auto kind) { activate<kind()>(strip.sums, factors); });
  };
  gemm(x, args.first.weight, hidden.matrix, {false, args.first.bias, epilogue});
  gemm(hidden.matrix, args.last.weight, out, {false, args.last.bias});
  if (norm_after || args.add_residual) {
    add_norm({out, {}, {}, args.add_residual ? input : Matrix{}, norm_after ? args.norm : LayerNorm{}, {}, out},
             nullptr);
  }
}

}  // namespace

void run(const FeedForward& args) {
  const int64_t rows = args.input.rows;
  const int workers = rows >= kBlockRows / 2 * thread_count() ? thread_count() : 1;
  const int64_t most_rows = kBlockRows * thread_count() / workers;
  parallel_workers(workers, [&](int worker) {
    const Range mine = share(rows, worker, workers);
    const int64_t blocks = ceil_div(mine.size(), most_rows);
    for (int64_t block = 0; block < blocks; ++block) {
      const Range part = share(mine.size(), block, blocks);
      const int64_t first = mine.begin + part.begin;
      run_rows(args, args.input.row_range(first, part.size()), args.out.row_range(first, part.size()));
    }
  });
}

}  // namespace fusedops::packed

// sum = residual + dropout(input + bias); out = (sum - mean) / sqrt(variance + epsilon) * scale + shift.
//
// Nothing is written before a row's last pass, and a thread writes only the groups that it read, so either output may
// be the input.
#include <fusedops/detail/shared/norm.h>
#include <fusedops/detail/cuda/launch.cuh>

#include "row_norm.cuh"

namespace fusedops {
namespace {

using namespace cuda;

template <class A, bool Wide>
__global__ void __launch_bounds__(kMaxRowThreads) add_norm_kernel(const __grid_constant__ AddNormArgs args) {
  const int64_t cols = args.input.cols;
  const Dropper<A> dropper(args.dropout);
  for (int64_t row = blockIdx.x; row < args.input.rows; row += gridDim.x) {
    A values[kGroup];
    const auto form_sum = [&](int64_t col) {
      const Fetch<A, kGroup> input(args.input, row, col);
      const Fetch<A, kGroup> residual(args.residual, row, col);
      const Fetch<A, kGroup> bias(args.bias, 0, col);
      A factors[kGroup];
      dropper.factors(factors, row, col);
      input.widen_to(values);
      add(values, bias);
      multiply(values, factors);
      add(values, residual);
    };
    const auto pass = passes_over_row<Wide>(cols, form_sum);

    RowNorm<A> norm;
    if (args.norm.enabled) {
      norm.find_rough_mean(pass, values, cols);
      A sums[2] = {};
      pass([&](int64_t col) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          const A deviation = norm.deviation(values[i], col + i < cols);
          sums[0] += deviation;
          sums[1] += deviation * deviation;
        }
      });
      block_sum(sums, shared_memory<A>());
      norm.set_spread(sums[0], sums[1], args.norm.epsilon);
    }

    pass([&](int64_t col) {
      store(args.sum, row, col, values);
      if (args.norm.enabled) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          values[i] = norm.normalise(values[i]);
        }
        apply_scale(values, args.norm.scale, col);
        add(values, Fetch<A, kGroup>(args.norm.shift, 0, col));
      }
      store(args.out, row, col, values);
    });
  }
}

}  // namespace

void add_norm(const AddNormArgs& args, void* stream) {
  const Matrix& input = args.input;
  const Launch spec{
      "add_norm", {std::min(input.rows, kMaxGridX)}, row_threads(input.cols), row_shared_bytes(input), stream};
  dispatch_row_kernel(input,
                      [&](auto zero, auto wide) { launch(spec, add_norm_kernel<decltype(zero), wide()>, args); });
}

}  // namespace fusedops

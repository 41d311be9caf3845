// With n the normalised row and g = grad_out * scale:
//   grad_sum = (g - mean(g) - n * mean(g * n)) / sqrt(variance + epsilon) + grad_skip;  grad_input = dropout(grad_sum)
//   grad_scale, grad_shift, grad_bias = the sums over rows of grad_out * n, grad_out, grad_input
//
// The statistics are recomputed, within the same two reductions as the means above. One wave of blocks strides over
// the rows. Each thread sums its own columns, in registers or, when Wide, in its block's row of the workspace.
#include <fusedops/detail/cuda/sum_rows.h>
#include <fusedops/detail/shared/norm.h>
#include <fusedops/detail/cuda/launch.cuh>

#include "row_norm.cuh"

namespace fusedops {
namespace {

using namespace cuda;

constexpr int kResidentThreads = 640;  // a multiprocessor has registers for as many, at about 100 each
constexpr int kMinRowsPerBlock = 2;    // with fewer, the partial sums would be most of the traffic

enum ColumnSum { kScale, kShift, kBias, kColumnSums };

// Absent where nobody wants the gradient.
struct Partials {
  Matrix sums[kColumnSums];
};

template <class A, bool Wide>
__global__ void __launch_bounds__(kMaxRowThreads)
    add_norm_grad_kernel(const __grid_constant__ AddNormGradArgs args, const __grid_constant__ Partials partials) {
  const int64_t cols = args.grad_out.cols;
  const Dropper<A> dropper(args.dropout);
  A column_sums[kColumnSums][kGroup] = {};

  for (int64_t row = blockIdx.x; row < args.grad_out.rows; row += gridDim.x) {
    A values[kGroup];
    A upstream[kGroup];
    A grads[kGroup];
    const auto fetch = [&](int64_t col) {
      const Fetch<A, kGroup> sum(args.sum, row, col);
      const Fetch<A, kGroup> grad_out(args.grad_out, row, col);
      sum.widen_to(values);
      grad_out.widen_to(upstream);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        grads[i] = upstream[i];
      }
      if (args.norm.enabled) {
        apply_scale(grads, args.norm.scale, col);
      }
    };
    const auto add_to_columns = [&](ColumnSum which, int64_t col, const A(&terms)[kGroup]) {
      A(&sums)[kGroup] = column_sums[which];
      if constexpr (Wide) {
        const Matrix& partial = partials.sums[which];
        if (partial) {
          A* own = partial.at<A>(blockIdx.x) + col;
          const auto earlier = row == blockIdx.x ? Packet<A, kGroup>{} : load_packet<kGroup>(own);
#pragma unroll
          for (int i = 0; i < kGroup; ++i) {
            sums[i] = earlier[i] + terms[i];
          }
          store(own, sums);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          sums[i] += terms[i];
        }
      }
    };
    const auto pass = passes_over_row<Wide>(cols, fetch);

    RowNorm<A> norm;
    A mean_grad = 0;
    A mean_projection = 0;
    if (args.norm.enabled) {
      norm.find_rough_mean(pass, values, cols);
      A sums[kMaxRowSums] = {};
      pass([&](int64_t col) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          const A deviation = norm.deviation(values[i], col + i < cols);
          sums[0] += deviation;
          sums[1] += deviation * deviation;
          sums[2] += grads[i];
          sums[3] += grads[i] * deviation;
        }
      });
      block_sum(sums, shared_memory<A>());
      norm.set_spread(sums[0], sums[1], args.norm.epsilon);
      mean_grad = norm.mean(sums[2]);
      mean_projection = (norm.mean(sums[3]) - norm.correction * mean_grad) * norm.inverse_deviation;
    }

    pass([&](int64_t col) {
      const Fetch<A, kGroup> grad_skip(args.grad_skip, row, col);
      if (args.norm.enabled) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          const A normalised = norm.normalise(values[i]);
          grads[i] = (grads[i] - mean_grad - normalised * mean_projection) * norm.inverse_deviation;
          values[i] = upstream[i] * normalised;
        }
        add_to_columns(kScale, col, values);
        add_to_columns(kShift, col, upstream);
      }
      A factors[kGroup];
      dropper.factors(factors, row, col);
      add(grads, grad_skip);
      store(args.grad_sum, row, col, grads);
      multiply(grads, factors);
      store(args.grad_input, row, col, grads);
      add_to_columns(kBias, col, grads);
    });
  }

  if constexpr (!Wide) {
    for_each_group<false>(cols, [&](int64_t col) {
#pragma unroll
      for (int which = 0; which < kColumnSums; ++which) {
        if (partials.sums[which]) {
          store(partials.sums[which].at<A>(blockIdx.x) + col, column_sums[which]);
        }
      }
    });
  }
}

int64_t block_count(const Matrix& grad_out) {
  const int64_t wave = device_limits().multiprocessors * (kResidentThreads / row_threads(grad_out.cols));
  return std::min(wave, ceil_div(grad_out.rows, kMinRowsPerBlock));
}

}  // namespace

size_t workspace_bytes(const AddNormGradArgs& args) {
  const int wanted = bool(args.grad_scale) + bool(args.grad_shift) + bool(args.grad_bias);
  return wanted * bytes_of(partial_sums(args.grad_out, block_count(args.grad_out)));
}

void add_norm_grad(const AddNormGradArgs& args, void* workspace, void* stream) {
  const Matrix& grad_out = args.grad_out;
  const int64_t blocks = block_count(grad_out);
  RowSums sums{{{{}, args.grad_scale}, {{}, args.grad_shift}, {{}, args.grad_bias}}};
  Partials partials;
  char* unused = static_cast<char*>(workspace);
  for (int which = 0; which < kColumnSums; ++which) {
    if (sums.each[which].out) {
      Matrix partial = partial_sums(grad_out, blocks);
      partial.data = unused;
      unused += bytes_of(partial);
      partials.sums[which] = sums.each[which].x = partial;
    }
  }
  const Launch spec{"add_norm_grad", {blocks}, row_threads(grad_out.cols), row_shared_bytes(grad_out), stream};
  dispatch_row_kernel(grad_out, [&](auto zero, auto wide) {
    launch(spec, add_norm_grad_kernel<decltype(zero), wide()>, args, partials);
  });
  sum_few_rows(sums, stream);
}

}  // namespace fusedops

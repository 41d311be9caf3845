// The products of a linear layer's backward.
#pragma once

#include <algorithm>

#include <fusedops/detail/host/live_rows.h>
#include <fusedops/detail/host/matmul.h>

namespace fusedops::linear {

// The live rows of a vocabulary's gradient are gathered a few columns at a time, and so are never in memory twice.
constexpr int64_t kChunkBytes = 8 << 20;
constexpr int64_t kFewestChunkCols = 2048;

// For R rows, K inputs and N outputs. The three results are optional.
struct Backward {
  Matrix grad_out;     // [R, N]
  Matrix input;        // [R, K]; absent unless grad_weight needs it
  Matrix weight;       // [N, K]
  Matrix grad_input;   // grad_out @ weight
  Matrix grad_weight;  // grad_out.T @ input
  Matrix grad_bias;    // the sum of grad_out's rows

  Backward output_range(int64_t first, int64_t count) const {
    return {grad_out.col_range(first, count),    input,
            weight.row_range(first, count),      grad_input,
            grad_weight.row_range(first, count), grad_bias.col_range(first, count)};
  }
};

inline void run_dense(const Tensor& like, const Backward& pass, bool adds_to_grad_input) {
  if (pass.grad_bias) {
    sum_rows(like, pass.grad_out, pass.grad_bias);
  }
  if (pass.grad_weight) {
    matmul(like, pass.grad_out.transposed(), pass.input, pass.grad_weight);
  }
  if (pass.grad_input) {
    matmul(like, pass.grad_out, pass.weight, pass.grad_input, {adds_to_grad_input});
  }
}

inline void run_on_rows(const Tensor& like, const Backward& whole, const LiveRows& live) {
  const int64_t outputs = whole.weight.rows;
  const DType dtype = whole.weight.dtype;
  // In a half type, the input's gradient would be rounded once for each chunk.
  const bool is_whole = whole.grad_input && dtype != acc_dtype(dtype);
  const int64_t limit = std::max(kFewestChunkCols, kChunkBytes / size_of(dtype) / std::max<int64_t>(live.size(), 1));
  const int64_t step = is_whole ? outputs : ceil_div(outputs, std::max<int64_t>(outputs / limit, 1));
  const Tensor grads = allocate(like, {live.size(), step});
  const Tensor inputs = allocate(like, {live.size(), whole.input.cols});

  Backward compact = whole;
  compact.input = matrix_of(inputs);
  compact.grad_input = whole.grad_input.row_range(0, live.size());
  live.gather(whole.input, compact.input);
  for (int64_t first = 0; first < outputs; first += step) {
    Backward chunk = compact.output_range(first, std::min(step, outputs - first));
    const Matrix gathered = matrix_of(grads).col_range(0, chunk.grad_out.cols);
    live.gather(chunk.grad_out, gathered);
    chunk.grad_out = gathered;
    run_dense(like, chunk, first > 0);
  }
  live.spread(compact.grad_input, whole.grad_input);
}

// Rows of grad_out that are zero are left out.
inline void run(const Tensor& like, const Backward& pass) {
  const int64_t row_work = pass.weight.rows * pass.weight.cols * (bool(pass.grad_input) + bool(pass.grad_weight));
  const LiveRows live = LiveRows::of(pass.grad_out, row_work, {pass.input}, pass.grad_input);
  live.skips() ? run_on_rows(like, pass, live) : run_dense(like, pass, false);
}

}  // namespace fusedops::linear

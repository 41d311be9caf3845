// The attention between the projections, which csrc/cpu and csrc/cuda each implement.
//
// For each of N rows (the flattened leading dimensions) and H heads, with R queries, K keys and head width C:
//   s[i, j]   = q[i] . k[j] / sqrt(C) + the sum of the biases at [n, h, i, j]
//   p[i, j]   = exp(s[i, j] - max[i]) / sum[i], or 0 throughout a row whose scores are all -inf
//   out[i, c] = sigmoid(gate[i, c]) * sum over j of p[i, j] * v[j, c]
//
// p is never in memory: the backward recomputes it from max and 1 / sum. These stay apart because in a row hidden by
// -1e9 their log-sum-exp would round to the maximum. For the same reason both passes must form s with the same
// operations in the same order: near -1e9, one unit in the last place is a factor of e^64.
#pragma once

#include <fusedops/detail/shared/dtype.h>

namespace fusedops::gate_attention {

// Both limits keep the arguments within the 4 KiB that a CUDA kernel may take.
inline constexpr int kMaxBiases = 16;
inline constexpr int kMaxBatchAxes = 8;  // axes of size 1 do not count

// In elements, and 0 along an axis that broadcasts.
struct Strides {
  int64_t batch[kMaxBatchAxes];
  int64_t head;
  int64_t query;
  int64_t key;  // 0 or 1
};

struct Bias {
  const void* data;
  DType dtype;
  bool is_boolean;  // bytes that stand for 0 (true) and -inf (false); dtype is then unused
  Strides strides;
  void* grad;  // null, or a contiguous array of Acc: zeros, or the sums of earlier chunks
  Strides grad_strides;
};

// No size is 0. The arrays are contiguous and hold rows first_row .. first_row + rows, while biases span all N.
struct Attention {
  DType dtype;
  int64_t first_row;
  int64_t rows;
  int64_t heads;
  int64_t queries;
  int64_t keys;
  int64_t width;

  const void* q;     // [rows, R, H, C]
  const void* k;     // [rows, K, H, C]
  const void* v;     // [rows, K, H, C]
  const void* gate;  // [rows, R, H, C], or null
  void* out;         // [rows, R, H, C]
  void* ungated;     // `out` before the gate, or null. Given this, the backward writes `out` and does not read it.
  void* softmax;  // [rows, H, R, 2] of Acc: max, in the kernels' own unit, and 1 / sum. The forward skips it if null.

  int batch_axes;
  int64_t batch_sizes[kMaxBatchAxes];  // their product is N
  int bias_count;
  Bias biases[kMaxBiases];

  // Where the [R, K] slice of a bias, or of its gradient, starts.
  FUSEDOPS_HOST_DEVICE int64_t offset(const Strides& strides, int64_t row, int64_t head) const {
    int64_t result = head * strides.head;
    int64_t rest = first_row + row;
    for (int axis = batch_axes - 1; axis > 0; --axis) {
      result += rest % batch_sizes[axis] * strides.batch[axis];
      rest /= batch_sizes[axis];
    }
    return result + rest * strides.batch[0];
  }
};

// Shaped like their namesakes in Attention. All but `out` are results, and null where they are not wanted.
struct Gradients {
  void* out;  // may be overwritten
  void* q;
  void* k;
  void* v;
  void* gate;
  void* workspace;  // of backward_workspace_bytes()
};

// The rows in each of the fewest equal chunks that take about `limit` bytes at most.
inline int64_t even_chunk(int64_t rows, int64_t row_bytes, int64_t limit) {
  return ceil_div(rows, ceil_div(rows * row_bytes, limit));
}

// How many rows to project and attend at a time, given the bytes of one row's projections.
int64_t chunk_rows(int64_t rows, int64_t row_bytes, bool training);

// Whether the backward of gated attention wants `ungated` kept in the place of `out`.
bool keeps_ungated();

// These read only the sizes and the biases. A workspace lasts through all the chunks of a pass.
int64_t forward_workspace_bytes(const Attention& attention);
int64_t backward_workspace_bytes(const Attention& attention);

void forward(const Attention& attention, void* workspace, void* stream);
void backward(const Attention& attention, const Gradients& grads, void* stream);

}  // namespace fusedops::gate_attention

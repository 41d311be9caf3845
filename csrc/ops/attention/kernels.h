// The CPU's attention, under both gate_attention and sdpa.
//
// For each of N rows and H heads, with R queries, K keys, and the head widths C and V:
//   s[i, j]   = scale * q[i] . k[j] + the sum of the biases at [n, h, i, j], or -inf where causal and j > i
//   p[i, j]   = exp(s[i, j] - max[i]) / sum[i], or 0 throughout a row whose scores are all -inf
//   out[i, c] = sigmoid(gate[i, c]) * sum over j of dropout(p)[i, j] * v[j, c]
//
// p is never in memory: the backward recomputes it from max and 1 / sum. These stay apart because in a row hidden by
// -1e9 their log-sum-exp would round to the maximum. For the same reason both passes must form s with the same
// operations in the same order: near -1e9, one unit in the last place is a factor of e^64.
#pragma once

#include <fusedops/detail/shared/dropout.h>
#include <fusedops/detail/shared/matrix.h>

#include "ops/attention/score_grid.h"

namespace fusedops::attention {

// [rows, heads, length, width], with any strides. It is absent if `first` is.
struct Heads {
  Matrix first;  // [length, width]
  int64_t row_stride = 0;
  int64_t head_stride = 0;

  explicit operator bool() const { return bool(first); }

  Matrix operator()(int64_t row, int64_t head) const {
    const int64_t bytes = (row * row_stride + head * head_stride) * size_of(first.dtype);
    Matrix result = first;
    result.data = first ? static_cast<char*>(first.data) + bytes : nullptr;
    return result;
  }
};

struct Attention : ScoreGrid {
  int64_t group = 1;  // how many neighbouring heads share their keys and values
  double scale = 1;
  bool causal = false;
  // Leaves out the keys that a whole block of queries cannot see, and any NaN in them. `causal` and groups need it.
  // The backward then also leaves out the queries at the end of a block that have no gradient.
  bool skips_hidden = false;
  Dropout dropout;  // on p as [N * H * R, K]

  Heads q;                  // [rows, H, R, C]
  Heads k;                  // [rows, H / group, K, C]
  Heads v;                  // [rows, H / group, K, V]
  Heads gate;               // [rows, H, R, V]; optional, and only where V = C
  Heads out;                // [rows, H, R, V]; the backward reads it only for the gate's gradient
  void* softmax = nullptr;  // [rows, H, R, 2] of Acc: max and 1 / sum. The forward skips it if null.

  int64_t width() const { return q.first.cols; }
  int64_t value_width() const { return v.first.cols; }
  int64_t key_heads() const { return heads / group; }
};

// Shaped like their namesakes in Attention. All but `out` are results, and absent where they are not wanted.
struct Gradients {
  Heads out;
  Heads q;
  Heads k;
  Heads v;
  Heads gate;
};

void forward(const Attention& attention);
void backward(const Attention& attention, const Gradients& grads);

}  // namespace fusedops::attention

// The attention between the projections, which csrc/cpu and csrc/cuda each implement.
//
// It is that of ops/attention/kernels.h, with a scale of 1 / sqrt(C), one head width, and no dropout.
#pragma once

#include "ops/attention/score_grid.h"

namespace fusedops::gate_attention {

using attention::Bias, attention::even_chunk, attention::kMaxBatchAxes, attention::Strides;

// The arrays are contiguous, and hold the grid's rows.
struct Attention : attention::ScoreGrid {
  int64_t width;

  const void* q;     // [rows, R, H, C]
  const void* k;     // [rows, K, H, C]
  const void* v;     // [rows, K, H, C]
  const void* gate;  // [rows, R, H, C], or null
  void* out;         // [rows, R, H, C]
  void* ungated;     // `out` before the gate, or null. Given this, the backward writes `out` and does not read it.
  void* softmax;  // [rows, H, R, 2] of Acc: max, in the kernels' own unit, and 1 / sum. The forward skips it if null.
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

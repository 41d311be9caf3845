// What the backward's kernels share. With g = d_out * sigmoid(gate):
//   d_p = g @ v^T,   mean[i] = sum over j of p[i, j] * d_p[i, j],   d_s = p * (d_p - mean)
#pragma once

#include "cuda/gate_attention/scores.cuh"

namespace fusedops::gate_attention {

// The workspace starts with `mean`, [rows, H, R] of Acc.
inline int64_t mean_bytes(const Attention& attention) {
  const int64_t count = attention.rows * attention.heads * attention.queries;
  return round_up(count * size_of(acc_dtype(attention.dtype)), kVectorBytes);
}

// p and d_p of a tile. p is 0 past the last query and the last key.
template <class T, int Width>
struct Weights {
  using A = Acc<T>;
  using Tiles = Scores<T, Width>;

  __device__ __forceinline__ Weights(const Tiles& tiles, const Attention& attention, const Gradients& grads,
                                     const Position& at, Changed changed, int64_t channel) {
    A softmax[2][2] = {{A(INFINITY), 0}, {A(INFINITY), 0}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t index = tiles.query_index(at, half);
      if (index >= 0) {
        load(softmax[half], static_cast<const A*>(attention.softmax) + 2 * index, 2);
      }
    }
    tiles.template compute<true>(at, changed, channel, grads.out, p, d);
    p.for_each([&](int half, A& score) { score = fast_exp(score - softmax[half][0]) * softmax[half][1]; });
  }

  // Turns d from d_p into d_s.
  __device__ __forceinline__ void center(const A (&mean)[2]) {
    d.zip(p, [&](int half, A& gradient, A weight) { gradient = weight * (gradient - mean[half]); });
  }

  // The same, with the mean that the queries' kernel left in the workspace.
  __device__ __forceinline__ void center(const Tiles& tiles, const Gradients& grads, const Position& at) {
    A mean[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t index = tiles.query_index(at, half);
      mean[half] = index < 0 ? A(0) : static_cast<const A*>(grads.workspace)[index];
    }
    center(mean);
  }

  typename Tiles::Square p;
  typename Tiles::Square d;
};

// What bias_gradients needs after `mean`.
int64_t bias_workspace_bytes(const Attention& attention);

// Reads g and `mean`.
void bias_gradients(const Attention& attention, const Gradients& grads, void* stream);

}  // namespace fusedops::gate_attention

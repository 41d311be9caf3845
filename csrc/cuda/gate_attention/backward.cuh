// What the backward's kernels share. With o the result before the gate, and g = d_out * sigmoid(gate):
//   d_p = g @ v^T,   mean[i] = g[i] . o[i] = sum over j of p[i, j] * d_p[i, j],   d_s = p * (d_p - mean)
//
// They work on transposed tiles, with a row for each key. p and d_s are then the left operands of d_v and d_k as they
// lie in registers.
#pragma once

#include "cuda/gate_attention/biases.cuh"

namespace fusedops::gate_attention {

enum Statistic { kMaximum, kInverseSum, kMean, kStatistics };

// What gives p = 0 past the last query.
template <class A>
__device__ __forceinline__ A filler_of(int statistic) {
  return statistic == kMaximum ? A(INFINITY) : A(0);
}

// Three numbers for each query: [rows, H, kStatistics, padded] of Acc.
struct Statistics {
  void* data;
  int padded;

  template <class A>
  __device__ __forceinline__ A* line(int row_and_head, int statistic) const {
    return static_cast<A*>(data) + (int64_t{row_and_head} * kStatistics + statistic) * padded;
  }
};

// The statistics of a step's queries, in shared memory.
template <class A, int Count>
struct StepStatistics {
  A lines[kStatistics][Count];

  // A warp starts to copy each line.
  __device__ __forceinline__ void load(const Statistics& all, int row_and_head, int query) {
    const int statistic = warp_index();
    if (statistic < kStatistics) {
      load_line(lines[statistic], all.line<A>(row_and_head, statistic) + query, all.padded - query,
                filler_of<A>(statistic), lane_index());
    }
  }

  // Turns scores into p, and d_p into d_s, for the queries from `first` on.
  template <class Square>
  __device__ __forceinline__ void apply(Square& p, Square& d, int first) const {
    p.for_each([&](int line, int place, A& score) {
      const auto of = [&](Statistic statistic) {
        return load_packet<2>(lines[statistic] + first + Square::col_of(place / 2 * 2))[place % 2];
      };
      score = fast_exp2(score - of(kMaximum)) * of(kInverseSum);
      d(line, place) = score * (d(line, place) - of(kMean));
    });
  }
};

// Replaces d_out with g, and writes d_gate, the statistics and, beside `ungated`, attention.out.
void prepare_backward(const Attention& attention, const Gradients& grads, const Statistics& statistics, void* stream);

int64_t bias_workspace_bytes(const Attention& attention);

void bias_gradients(const Attention& attention, const Scores& scores, const void* g, const Statistics& statistics,
                    void* workspace, void* stream);

}  // namespace fusedops::gate_attention

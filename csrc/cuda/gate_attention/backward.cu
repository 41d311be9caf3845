// The backward of ops/gate_attention/kernels.h, in the terms of backward.cuh:
//   d_gate = d_out * out * (1 - sigmoid(gate))
//   d_q = d_s @ k / sqrt(C),   d_k = d_s^T @ q / sqrt(C),   d_v = p^T @ g
//
// Each result has one owner, which recomputes the tiles that it needs. Nothing is added atomically, so the bits are the
// same in every run.
#include "cuda/gate_attention/backward.cuh"

namespace fusedops::gate_attention {
namespace {

constexpr int kGateThreads = 256;

// Writes d_gate, and replaces d_out with g.
template <class T>
__global__ void __launch_bounds__(kGateThreads)
    gate_kernel(const T* gate, const T* out, T* d_out, T* d_gate, int64_t size) {
  constexpr int kCount = kVectorWidth<T>;
  const int64_t first = (int64_t{blockIdx.x} * kGateThreads + threadIdx.x) * kCount;
  const Packet<T, kCount> gates = load_packet<kCount>(gate + first, size - first);
  const Packet<T, kCount> outs = load_packet<kCount>(out + first, size - first);
  const Packet<T, kCount> d_outs = load_packet<kCount>(d_out + first, size - first);
  Acc<T> g[kCount];
  Acc<T> d_gates[kCount];
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    const Acc<T> open = sigmoid(gates[index]);
    g[index] = d_outs[index] * open;
    d_gates[index] = d_outs[index] * outs[index] * (1 - open);
  }
  store(d_out + first, g, size - first);
  if (d_gate) {
    store(d_gate + first, d_gates, size - first);
  }
}

// Writes `mean` and d_q, for a tile of queries.
//
// `mean` also equals d_out . out, but the rounding of `out` would then leave a d_s where one key takes all the
// attention, to be multiplied by k. So it is a running mean over the keys, and each change to it is taken back out of
// d_q.
template <class T, int Width>
__global__ void __launch_bounds__(kThreads<T>, kBackwardBlocks<T, Width>)
    queries_kernel(const __grid_constant__ Attention attention, const Gradients grads) {
  using A = Acc<T>;
  using Tiles = Scores<T, Width>;
  const Tiles tiles(attention);
  const auto [row, head, query, channel] = tiles.share(attention.queries);
  Position at = {row, head, query, 0};

  A mass[2] = {};  // this lane's sums of p, and of p * d_p
  A moment[2] = {};
  A mean[2] = {};
  typename Tiles::Slice d_q;
  typename Tiles::Slice attended_keys;  // p @ k
  for (; at.key < attention.keys; at.key += kTile<T>) {
    Weights<T, Width> weights(tiles, attention, grads, at, {at.key == 0, true}, channel);
    weights.p.zip(weights.d, [&](int half, A p, A d_p) {
      mass[half] += p;
      moment[half] = fma(p, d_p, moment[half]);
    });
    A change[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const A total = warp_sum<4>(mass[half]);
      const A updated = warp_sum<4>(moment[half]) / (total == 0 ? A(1) : total);
      change[half] = updated - mean[half];
      mean[half] = updated;
    }
    if (grads.q) {
      d_q.zip(attended_keys, [&](int half, A& sum, A key) { sum -= change[half] * key; });
      weights.center(mean);
      add_weighted(d_q, weights.d, tiles.shared.k, tiles.shared.weights);
      add_weighted(attended_keys, weights.p, tiles.shared.k, tiles.shared.weights);
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t index = tiles.query_index(at, half);
    if (index >= 0 && channel == 0 && accumulator_column(0) == 0) {
      static_cast<A*>(grads.workspace)[index] = mean[half];
    }
  }
  if (grads.q) {
    Tiles::store_slice(tiles.query_side(grads.q, at, channel), d_q, tiles.scale);
  }
}

// Writes d_k and d_v, for a tile of keys. p and d_s pass through shared memory, where each warp takes 16 keys of them.
template <class T, int Width>
__global__ void __launch_bounds__(kThreads<T>, kBackwardBlocks<T, Width>)
    keys_kernel(const __grid_constant__ Attention attention, const Gradients grads) {
  using Tiles = Scores<T, Width>;
  const Tiles tiles(attention);
  const auto [row, head, key, channel] = tiles.share(attention.keys);
  Position at = {row, head, 0, key};

  typename Tiles::Slice d_k;
  typename Tiles::Slice d_v;
  for (; at.query < attention.queries; at.query += kTile<T>) {
    Weights<T, Width> weights(tiles, attention, grads, at, {true, at.query == 0}, channel);
    weights.p.store_to(tiles.shared.weights);
    if (grads.k) {
      weights.center(tiles, grads, at);
      weights.d.store_to(tiles.shared.d_scores);
    }
    __syncthreads();
    if (grads.k) {
      add_transposed(d_k, tiles.shared.d_scores, tiles.shared.q);
    }
    if (grads.v) {
      add_transposed(d_v, tiles.shared.weights, tiles.shared.g);
    }
  }
  if (grads.k) {
    Tiles::store_slice(tiles.key_side(grads.k, at, channel), d_k, tiles.scale);
  }
  if (grads.v) {
    Tiles::store_slice(tiles.key_side(grads.v, at, channel), d_v, 1);
  }
}

}  // namespace

int64_t backward_workspace_bytes(const Attention& attention) {
  return mean_bytes(attention) + bias_workspace_bytes(attention);
}

void backward(const Attention& attention, const Gradients& grads, void* stream) {
  bool needs_mean = grads.q || grads.k;
  for (int index = 0; index < attention.bias_count; ++index) {
    needs_mean |= attention.biases[index].grad != nullptr;
  }
  dispatch_shape(attention, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int kWidth = decltype(width)::value;
    using Tiles = Scores<T, kWidth>;
    if (attention.gate) {
      const int64_t size = attention.rows * attention.queries * attention.heads * attention.width;
      launch(
          {"gate_attention's gate gradient", {ceil_div(size, kGateThreads * kVectorWidth<T>)}, kGateThreads, 0, stream},
          gate_kernel<T>, static_cast<const T*>(attention.gate), static_cast<const T*>(attention.out),
          static_cast<T*>(grads.out), static_cast<T*>(grads.gate), size);
    }
    if (needs_mean) {
      launch({"gate_attention's query gradient", Tiles::grid(attention, attention.queries), kThreads<T>,
              Shared<T, kWidth>::row_pass_bytes(), stream},
             queries_kernel<T, kWidth>, attention, grads);
    }
    if (grads.k || grads.v) {
      launch({"gate_attention's key and value gradients", Tiles::grid(attention, attention.keys), kThreads<T>,
              sizeof(Shared<T, kWidth>), stream},
             keys_kernel<T, kWidth>, attention, grads);
    }
  });
  bias_gradients(attention, grads, stream);
}

}  // namespace fusedops::gate_attention

// The forward of ops/gate_attention/kernels.h. A block takes a tile of queries through all the keys with an online
// softmax. Sums are in float, or double for float64; for half types the weights are rounded before they meet v.
#include <algorithm>
#include <cfloat>

#include "cuda/gate_attention/scores.cuh"

namespace fusedops::gate_attention {
namespace {

// A chunk's projections in inference, for each multiprocessor: enough work to make the launches negligible.
constexpr int64_t kChunkBytesPerMultiprocessor = 2 << 20;

template <class T, int Width>
__global__ void __launch_bounds__(kThreads<T>, kForwardBlocks<T, Width>)
    forward_kernel(const __grid_constant__ Attention attention) {
  using A = Acc<T>;
  using Tiles = Scores<T, Width>;
  const Tiles tiles(attention);
  const auto [row, head, query, channel] = tiles.share(attention.queries);
  Position at = {row, head, query, 0};

  // Starting from the lowest finite number, hidden keys give exp(-inf) and never exp(-inf + inf).
  constexpr A kLowest = sizeof(A) == 8 ? A(-DBL_MAX) : A(-FLT_MAX);
  A maximum[2] = {kLowest, kLowest};
  A sum[2] = {};  // of this lane's columns
  typename Tiles::Slice out;
  for (; at.key < attention.keys; at.key += kTile<T>) {
    typename Tiles::Square scores;
    tiles.template compute<false>(at, {at.key == 0, true}, channel, nullptr, scores, scores);
    A highest[2] = {maximum[0], maximum[1]};
    scores.for_each([&](int half, A score) { highest[half] = fmax(highest[half], score); });
    A decay[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      highest[half] = warp_max<4>(highest[half]);
      decay[half] = fast_exp(maximum[half] - highest[half]);
      maximum[half] = highest[half];
      sum[half] *= decay[half];
    }
    scores.for_each([&](int half, A& score) {
      score = fast_exp(score - maximum[half]);
      sum[half] += score;
    });
    out.for_each([&](int half, A& value) { value *= decay[half]; });
    add_weighted(out, scores, tiles.shared.v, tiles.shared.weights);
  }

  A inverse[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const A total = warp_sum<4>(sum[half]);
    inverse[half] = total == 0 ? A(0) : 1 / total;
    const int64_t index = tiles.query_index(at, half);
    if (attention.softmax && index >= 0 && channel == 0 && accumulator_column(0) == 0) {
      store(static_cast<A*>(attention.softmax) + 2 * index, {maximum[half], inverse[half]}, 2);
    }
  }
  out.for_each([&](int half, A& value) { value *= inverse[half]; });
  if (attention.gate) {
    const HeadView<T> gate = tiles.query_side(attention.gate, at, channel);
    out.for_each_pair([&](int, int line, int col, A& first, A& second) {
      A values[2];
      load(values, gate.data + line * gate.stride + col, line < gate.rows ? gate.cols - col : 0);
      first *= sigmoid(values[0]);
      second *= sigmoid(values[1]);
    });
  }
  Tiles::store_slice(tiles.query_side(attention.out, at, channel), out, 1);
}

}  // namespace

// The backward sums a bias's gradient over all rows in one launch.
int64_t chunk_rows(int64_t rows, int64_t row_bytes, bool training) {
  return training ? rows : even_chunk(rows, row_bytes, kChunkBytesPerMultiprocessor * device_limits().multiprocessors);
}

void forward(const Attention& attention, void* stream) {
  dispatch_shape(attention, [&](auto element, auto width) {
    using T = decltype(element);
    constexpr int kWidth = decltype(width)::value;
    const Grid grid = Scores<T, kWidth>::grid(attention, attention.queries);
    launch({"gate_attention's forward", grid, kThreads<T>, Shared<T, kWidth>::row_pass_bytes(), stream},
           forward_kernel<T, kWidth>, attention);
  });
}

}  // namespace fusedops::gate_attention

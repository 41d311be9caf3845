// The gradient of each bias: d_s of backward.cuh, summed over the axes along which the bias broadcasts.
//
// A block owns one tile of the gradient and walks over the tiles of scores that fall on it, in a fixed order. Where
// that leaves too few blocks, the walk is cut into parts, whose sums go to the workspace and are then added in order.
#include <algorithm>

#include "cuda/gate_attention/backward.cuh"

namespace fusedops::gate_attention {
namespace {

// Enough blocks to fill a multiprocessor twice over, so that the last wave is a small share.
constexpr int64_t kBlocksPerMultiprocessor = 8;
constexpr int kSumThreads = 256;
// No result has channels here, so one slice width serves all heads.
constexpr int kWidth = 32;

// The axes that number tiles of scores, innermost first. The batch axes follow these.
enum AxisName { kKeyTiles, kQueryTiles, kHeads, kFirstBatchAxis };

struct Axis {
  int64_t size;
  int64_t length;  // in elements rather than tiles
  bool summed;
};

__host__ __device__ __forceinline__ Axis axis_of(const Attention& attention, const Strides& strides, int tile_size,
                                                 int index) {
  switch (index) {
    case kKeyTiles:
      return {ceil_div(attention.keys, tile_size), attention.keys, strides.key == 0};
    case kQueryTiles:
      return {ceil_div(attention.queries, tile_size), attention.queries, strides.query == 0};
    case kHeads:
      return {attention.heads, attention.heads, strides.head == 0};
    default:
      const int axis = attention.batch_axes - 1 - (index - kFirstBatchAxis);
      return {attention.batch_sizes[axis], attention.batch_sizes[axis], strides.batch[axis] == 0};
  }
}

struct Walk {
  int64_t tiles = 1;  // of the gradient
  int64_t steps = 1;  // tiles of scores for each of those
  int64_t parts = 1;
  int64_t size = 1;  // the gradient's elements

  int64_t workspace_size() const { return parts > 1 ? parts * size : 0; }
};

template <class T>
Walk plan_walk(const Attention& attention, const Strides& strides) {
  Walk walk;
  for (int index = 0; index < kFirstBatchAxis + attention.batch_axes; ++index) {
    const Axis axis = axis_of(attention, strides, kTile<T>, index);
    (axis.summed ? walk.steps : walk.tiles) *= axis.size;
    walk.size *= axis.summed ? 1 : axis.length;
  }
  walk.parts =
      std::clamp<int64_t>(kBlocksPerMultiprocessor * device_limits().multiprocessors / walk.tiles, 1, walk.steps);
  return walk;
}

// The tile of scores that one step adds to one tile of the gradient.
__device__ __forceinline__ Position locate(const Attention& attention, const Strides& strides, int tile_size,
                                           int64_t tile, int64_t step) {
  Position at = {};
  int64_t inner_rows = 1;
#pragma unroll 1
  for (int index = 0; index < kFirstBatchAxis + attention.batch_axes; ++index) {
    const Axis axis = axis_of(attention, strides, tile_size, index);
    const int64_t number = axis.summed ? step : tile;
    const int64_t rest = number / axis.size;
    const int64_t place = number - rest * axis.size;
    step = axis.summed ? rest : step;
    tile = axis.summed ? tile : rest;
    if (index == kKeyTiles) {
      at.key = place * tile_size;
    } else if (index == kQueryTiles) {
      at.query = place * tile_size;
    } else if (index == kHeads) {
      at.head = place;
    } else {
      at.row += place * inner_rows;
      inner_rows *= axis.size;
    }
  }
  return at;
}

// `sums` is [parts, size].
template <class T>
__global__ void __launch_bounds__(kThreads<T>, kBackwardBlocks<T, kWidth>)
    bias_kernel(const __grid_constant__ Attention attention, const Gradients grads, int bias, Walk walk, Acc<T>* sums) {
  using A = Acc<T>;
  using Tiles = Scores<T, kWidth>;
  constexpr int kSize = kTile<T>;
  const Tiles tiles(attention);
  const Strides& strides = attention.biases[bias].grad_strides;
  const int64_t last_slice = (Tiles::slices(attention) - 1) * kWidth;
  const int64_t part = blockIdx.y;

  typename Tiles::Square total;
  Position at = {};
  for (int64_t step = part; step < walk.steps; step += walk.parts) {
    at = locate(attention, strides, kSize, blockIdx.x, step);
    Weights<T, kWidth> weights(tiles, attention, grads, at, {true, true}, last_slice);
    weights.center(tiles, grads, at);
    total.zip(weights.d, [](int, A& sum, A d_score) { sum += d_score; });
  }

  // Along an axis that is summed, the tile collapses to one line.
  auto& tile = tiles.shared.pair_bias;
  __syncthreads();
  total.store_to(tile);
  __syncthreads();
  const int rows = strides.query ? kSize : 1;
  const int cols = strides.key ? kSize : 1;
  A* const slice = sums + part * walk.size + attention.offset(strides, at.row, at.head);
#pragma unroll 1
  for (int index = threadIdx.x; index < rows * cols; index += kThreads<T>) {
    const int row = index / cols;
    const int col = index % cols;
    A sum = 0;
#pragma unroll 1
    for (int line = row; line < kSize; line += rows) {
      A line_sum = 0;
#pragma unroll 1
      for (int place = col; place < kSize; place += cols) {
        line_sum += tile[line][place];
      }
      sum += line_sum;
    }
    if (at.query + row < attention.queries && at.key + col < attention.keys) {
      slice[(at.query + row) * strides.query + (at.key + col) * strides.key] = sum;
    }
  }
}

template <class A>
__global__ void __launch_bounds__(kSumThreads) sum_parts_kernel(const A* sums, Walk walk, A* grad) {
  const int64_t index = int64_t{blockIdx.x} * kSumThreads + threadIdx.x;
  if (index < walk.size) {
    A total = 0;
    for (int64_t part = 0; part < walk.parts; ++part) {
      total += sums[part * walk.size + index];
    }
    grad[index] = total;
  }
}

// Calls body(T{}, index, walk) for each bias that has a gradient.
template <class Body>
void for_each_gradient(const Attention& attention, Body body) {
  dispatch_dtype(attention.dtype, [&](auto element) {
    for (int index = 0; index < attention.bias_count; ++index) {
      if (attention.biases[index].grad) {
        body(element, index, plan_walk<decltype(element)>(attention, attention.biases[index].grad_strides));
      }
    }
  });
}

}  // namespace

int64_t bias_workspace_bytes(const Attention& attention) {
  int64_t most = 0;
  for_each_gradient(attention, [&](auto, int, const Walk& walk) { most = std::max(most, walk.workspace_size()); });
  return most * size_of(acc_dtype(attention.dtype));
}

void bias_gradients(const Attention& attention, const Gradients& grads, void* stream) {
  for_each_gradient(attention, [&](auto element, int index, const Walk& walk) {
    using T = decltype(element);
    using A = Acc<T>;
    A* const grad = static_cast<A*>(attention.biases[index].grad);
    A* const parts = static_cast<A*>(grads.workspace) + mean_bytes(attention) / sizeof(A);
    launch({"gate_attention's bias gradient",
            {walk.tiles, walk.parts},
            kThreads<T>,
            Shared<T, kWidth>::row_pass_bytes(),
            stream},
           bias_kernel<T>, attention, grads, index, walk, walk.parts > 1 ? parts : grad);
    if (walk.parts > 1) {
      launch({"gate_attention's sum of bias gradients", {ceil_div(walk.size, kSumThreads)}, kSumThreads, 0, stream},
             sum_parts_kernel<A>, parts, walk, grad);
    }
  });
}

}  // namespace fusedops::gate_attention

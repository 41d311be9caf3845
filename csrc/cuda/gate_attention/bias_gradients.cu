// The gradient of each bias: d_s of backward.cuh, summed over the axes along which the bias broadcasts.
//
// A block owns one tile of the gradient, and recomputes the tiles of scores that fall on it, in a fixed order. Those
// two products cost less than a trip of d_s through memory. Where that leaves too few blocks, the walk is cut into
// parts, whose sums go to the workspace and are then added in order.
#include <algorithm>

#include "cuda/gate_attention/backward.cuh"
#include "cuda/gate_attention/shapes.cuh"

namespace fusedops::gate_attention {
namespace {

constexpr int kBlocksPerMultiprocessor = 2;
// With this many waves of blocks, the last one is a small share.
constexpr int kWaves = 4;
constexpr int kLeastStepsPerPart = 4;

// Each warp has a quarter of a square tile. A head passes through shared memory in slices of kWidth channels.
template <class T>
constexpr int kSide = sizeof(T) == 8 ? 32 : 64;

template <class T>
constexpr int kWidth = sizeof(T) == 2 ? 32 : 16;

template <class T>
union Shared {
  struct {
    Tile<T, kSide<T>, kWidth<T>> k;
    Tile<T, kSide<T>, kWidth<T>> v;
    Tile<T, kSide<T>, kWidth<T>> q;
    Tile<T, kSide<T>, kWidth<T>> g;
    StepStatistics<Acc<T>, kSide<T>> statistics;
    Acc<T> key_bias[kSide<T>];
  } steps[2];
  Acc<T> total[kSide<T>][kSide<T> + 1];  // by key, then query
};

// The first query and key of a tile of scores.
struct Position {
  int row;
  int head;
  int query;
  int key;
};

// One of the axes that number the tiles of scores: a place along it moves one coordinate by `unit`.
struct Axis {
  enum Coordinate { kRow, kHead, kQuery, kKey } coordinate;
  int size;
  int unit;
};

struct Walk {
  Axis axes[3 + kMaxBatchAxes];  // those of the gradient and then the summed ones, each innermost first
  int kept_axes = 0;
  int axis_count = 0;
  int64_t tiles = 1;  // of the gradient
  int64_t steps = 1;  // tiles of scores for each of those
  int64_t parts = 1;
  int64_t size = 1;  // the gradient's elements

  int64_t workspace_size() const { return parts > 1 ? parts * size : 0; }

  // Moves to place `number` among the axes from `begin` to `end`.
  __device__ __forceinline__ Position move(Position at, int begin, int end, int64_t number) const {
#pragma unroll 1
    for (int index = begin; index < end; ++index) {
      const Axis& axis = axes[index];
      const int64_t rest = index + 1 < end ? number / axis.size : 0;
      const int distance = (number - rest * axis.size) * axis.unit;
      number = rest;
      at.row += axis.coordinate == Axis::kRow ? distance : 0;
      at.head += axis.coordinate == Axis::kHead ? distance : 0;
      at.query += axis.coordinate == Axis::kQuery ? distance : 0;
      at.key += axis.coordinate == Axis::kKey ? distance : 0;
    }
    return at;
  }
};

Walk plan_walk(const Attention& attention, const Strides& strides, int side) {
  Walk walk;
  for (const bool summed : {false, true}) {
    const auto add_axis = [&](Axis::Coordinate coordinate, int length, int per_place, int unit, int64_t stride) {
      if ((stride == 0) == summed) {
        const int size = ceil_div(length, per_place);
        walk.axes[walk.axis_count] = {coordinate, size, unit};
        walk.axis_count += size > 1;
        (summed ? walk.steps : walk.tiles) *= size;
        walk.size *= summed ? 1 : length;
      }
    };
    add_axis(Axis::kKey, attention.keys, side, side, strides.key);
    add_axis(Axis::kQuery, attention.queries, side, side, strides.query);
    add_axis(Axis::kHead, attention.heads, 1, 1, strides.head);
    int inner_rows = 1;
    for (int axis = attention.batch_axes - 1; axis >= 0; --axis) {
      add_axis(Axis::kRow, attention.batch_sizes[axis], 1, inner_rows, strides.batch[axis]);
      inner_rows *= attention.batch_sizes[axis];
    }
    walk.kept_axes = summed ? walk.kept_axes : walk.axis_count;
  }
  const int64_t blocks = int64_t{kWaves} * kBlocksPerMultiprocessor * device_limits().multiprocessors;
  walk.parts = std::max<int64_t>(std::min(blocks / walk.tiles, walk.steps / kLeastStepsPerPart), 1);
  return walk;
}

// Where a bias's sums go: [parts, size].
struct Target {
  void* sums;
  Strides strides;
};

// Along an axis that is summed, the tile collapses to one line.
template <class T>
__device__ __forceinline__ void write_tile(const Scores& scores, const Strides& strides, const Position& at,
                                           Acc<T>* part) {
  constexpr int kSize = kSide<T>;
  const auto& total = shared_memory<Shared<T>>()->total;
  const int queries = strides.query ? kSize : 1;
  const int keys = strides.key ? kSize : 1;
  Acc<T>* const slice = part + scores.offset(strides, at.row, at.head);
#pragma unroll 1
  for (unsigned index = threadIdx.x; index < unsigned(queries) * kSize; index += kThreads) {
    const int query = index / kSize;
    const int key = index % kSize;
    if (key < keys && at.query + query < scores.queries && at.key + key < scores.keys) {
      Acc<T> sum = 0;
#pragma unroll 1
      for (int line = key; line < kSize; line += keys) {
        Acc<T> line_sum = 0;
#pragma unroll 1
        for (int place = query; place < kSize; place += queries) {
          line_sum += total[line][place];
        }
        sum += line_sum;
      }
      slice[(at.query + query) * strides.query + (at.key + key) * strides.key] = sum;
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    bias_kernel(const __grid_constant__ Scores scores, const void* g, const __grid_constant__ Statistics statistics,
                const __grid_constant__ Walk walk, const __grid_constant__ Target target) {
  using A = Acc<T>;
  constexpr int kQuarter = kSide<T> / 2;
  constexpr int kStrips = kQuarter / kStripRows;
  using Square = Fragment<A, kStrips, kQuarter>;
  using Left = LeftRows<T, kStrips, kWidth<T>, false>;
  Shared<T>& shared = *shared_memory<Shared<T>>();
  const int own_key = warp_index() / 2 * kQuarter;
  const int own_query = warp_index() % 2 * kQuarter;
  const int width = scores.width;
  const A scale = scale_of<A>(scores) * A(kLog2E);
  const Position origin = walk.move({}, 0, walk.kept_axes, blockIdx.x);
  const auto locate = [&](int64_t number) { return walk.move(origin, walk.kept_axes, walk.axis_count, number); };

  const auto load_step = [&](auto& step, const Position& at, int channel) {
    const auto load = [&](auto& tile, const void* array, int length, int first) {
      load_tile<kThreads>(tile, head_of<T>(scores, array, length, at.row, at.head).from(first, channel));
    };
    load(step.k, scores.k, scores.keys, at.key);
    load(step.v, scores.v, scores.keys, at.key);
    load(step.q, scores.q, scores.queries, at.query);
    load(step.g, g, scores.queries, at.query);
    step.statistics.load(statistics, at.row * int(scores.heads) + at.head, at.query);
    load_line(step.key_bias, scores.key_bias_of<A>(at.row, at.head) + at.key, scores.padded_keys - at.key, A(-INFINITY),
              threadIdx.x - kStatistics * kWarpSize);
  };

  Square total;
  Position at = locate(blockIdx.y);
  int current = 0;
  load_step(shared.steps[current], at, 0);
  for (int64_t number = blockIdx.y; number < walk.steps; number += walk.parts) {
    const Position here = at;
    Square p;
    Square d;
#pragma unroll 1
    for (int channel = 0; channel < width; channel += kWidth<T>, current ^= 1) {
      finish_copies();
      const bool is_last = channel + kWidth<T> >= width;
      if (!is_last || number + walk.parts < walk.steps) {
        at = is_last ? locate(number + walk.parts) : at;
        load_step(shared.steps[current ^ 1], at, is_last ? 0 : channel + kWidth<T>);
      }
      auto& step = shared.steps[current];
      add_row_products(p, Left(step.k[own_key]), step.q[own_query], width - channel);
      add_row_products(d, Left(step.v[own_key]), step.g[own_query], width - channel);
    }
    auto& step = shared.steps[current ^ 1];
    p.for_each([&](int line, int, A& score) { score = fma(score, scale, step.key_bias[own_key + p.row_of(line)]); });
    // A bias that the steps share stays in L1, so it is not worth the registers to fetch it ahead.
    PairBiases<T, Rows::kKeys, kStrips, kQuarter> pair_biases(scores, here.row, here.head, here.key + own_key);
    pair_biases.fetch(here.query + own_query);
    pair_biases.add_to(p, here.query + own_query);
    step.statistics.apply(p, d, own_query);
    total.for_each([&](int line, int place, A& sum) { sum += d(line, place); });
  }

  __syncthreads();
  total.for_each([&](int line, int place, A sum) {
    shared.total[own_key + total.row_of(line)][own_query + total.col_of(place)] = sum;
  });
  __syncthreads();
  write_tile<T>(scores, target.strides, origin, static_cast<A*>(target.sums) + blockIdx.y * walk.size);
}

template <class A>
__global__ void __launch_bounds__(kThreads) sum_parts_kernel(const A* sums, int64_t parts, int64_t size, A* grad) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < size) {
    A total = 0;
    for (int64_t part = 0; part < parts; ++part) {
      total += sums[part * size + index];
    }
    grad[index] = total;
  }
}

// Calls body(T{}, bias, walk) for each bias that has a gradient.
template <class Body>
void for_each_gradient(const Attention& attention, Body body) {
  dispatch_dtype(attention.dtype, [&](auto element) {
    for (int index = 0; index < attention.bias_count; ++index) {
      const Bias& bias = attention.biases[index];
      if (bias.grad) {
        body(element, bias, plan_walk(attention, bias.grad_strides, kSide<decltype(element)>));
      }
    }
  });
}

}  // namespace

int64_t bias_workspace_bytes(const Attention& attention) {
  int64_t most = 0;
  for_each_gradient(attention,
                    [&](auto, const Bias&, const Walk& walk) { most = std::max(most, walk.workspace_size()); });
  return most * size_of(acc_dtype(attention.dtype));
}

void bias_gradients(const Attention& attention, const Scores& scores, const void* g, const Statistics& statistics,
                    void* workspace, void* stream) {
  for_each_gradient(attention, [&](auto element, const Bias& bias, const Walk& walk) {
    using T = decltype(element);
    using A = Acc<T>;
    const Target target = {walk.parts > 1 ? workspace : bias.grad, bias.grad_strides};
    launch({"gate_attention's bias gradient", {walk.tiles, walk.parts}, kThreads, sizeof(Shared<T>), stream},
           bias_kernel<T>, scores, g, statistics, walk, target);
    if (walk.parts > 1) {
      launch({"gate_attention's sum of bias gradients", {ceil_div(walk.size, kThreads)}, kThreads, 0, stream},
             sum_parts_kernel<A>, static_cast<const A*>(workspace), walk.parts, walk.size, static_cast<A*>(bias.grad));
    }
  });
}

}  // namespace fusedops::gate_attention

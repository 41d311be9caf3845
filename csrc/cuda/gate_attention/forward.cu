// The forward of ops/gate_attention/kernels.h. A block takes a tile of queries through all the keys with an online
// softmax, and copies each step's keys and values while it works on the step before. Sums are in float, or double for
// float64; for half types the weights are rounded before they meet v.
#include "cuda/gate_attention/biases.cuh"
#include "cuda/gate_attention/shapes.cuh"

namespace fusedops::gate_attention {
namespace {

// A chunk's projections in inference, for each multiprocessor: enough work to make the launches negligible.
constexpr int64_t kChunkBytesPerMultiprocessor = 2 << 20;

// One running sum over all keys would be off by several units in float's last place. The backward subtracts g . out
// from numbers that are close to it, and so magnifies that error.
template <class T>
constexpr bool kSumsStepsApart = std::is_same_v<T, float>;

// float and double stay within the 64 KiB of shared memory of compute capability 7.5.
template <class T, int Width>
constexpr auto shape_of() {
  if constexpr (sizeof(T) > 2) {
    return Shape<T, Width, 1, Width == kWidestTile<T> ? 16 : 32, 3>{};
  } else if constexpr (Width == 32) {
    return Shape<T, Width, 2, 64, 2>{};
  } else if constexpr (Width == 64) {
    return Shape<T, Width, 1, 64, 3>{};
  } else {
    return Shape<T, Width, 1, 32, 2>{};
  }
}

// From compute capability 10.0 on, the compiler needs more registers for the rest. So the queries stay in shared
// memory.
#if __CUDA_ARCH__ >= 1000
template <class S>
using Queries = LeftRows<typename S::T, S::kStrips, S::kWidth, false>;
#else
template <class S>
using Queries = LeftRows<typename S::T, S::kStrips, S::kWidth>;
#endif

template <class S, class T = typename S::T>
struct Shared {
  struct Step {
    Tile<T, S::kStep, S::kWidth> k;
    Tile<T, S::kStep, S::kWidth> v;
    Acc<T> key_bias[S::kStep];
  };

  Tile<T, S::kRows, S::kWidth> q;
  Step steps[2];
  Tile<T, sizeof(T) == 2 ? 1 : S::kRows, S::kStep> spare;
};

// Writes a warp's results, with and without the gate.
template <class S, class T>
__device__ __forceinline__ void write_results(const Scores& scores, Fragment<Acc<T>, S::kStrips, S::kWidth>& sums,
                                              T* own_rows, const HeadView<T>& out) {
  constexpr int kCount = kVectorWidth<T>;
  using Each = Vectors<T, S::kWarpRows, S::kWidth, kWarpSize>;
  const auto beside_out = [&](const void* array, int row, int col) {
    return static_cast<T*>(const_cast<void*>(array)) + (out.at(row, col) - static_cast<T*>(scores.out));
  };
  Packet<T, kCount> gates[Each::kTurns] = {};
  if (scores.gate) {
    Each::for_each(lane_index(), [&](int turn, int row, int col) {
      gates[turn] = load_packet<kCount>(beside_out(scores.gate, row, col), out.count_at(row, col));
    });
  }
  for_each_vector(sums, own_rows, [&](int turn, int row, int col, Packet<T, kCount> result) {
    if (scores.ungated) {
      store_packet(beside_out(scores.ungated, row, col), result, out.count_at(row, col));
    }
    if (scores.gate) {
      Acc<T> gated[kCount];
      unrolled<kCount>([&](int index) { gated[index] = result[index] * gate_opening<T>(gates[turn][index]); });
      result = to_packet<T>(gated);
    }
    store_packet(out.at(row, col), result, out.count_at(row, col));
  });
}

template <class S>
__global__ void __launch_bounds__(kThreads, S::kBlocks) forward_kernel(const __grid_constant__ Scores scores) {
  using T = typename S::T;
  using A = Acc<T>;
  using Square = Fragment<A, S::kStrips, S::kStep>;
  constexpr int kLines = Square::kLines;
  Shared<S>& shared = *shared_memory<Shared<S>>();

  // A grid has fewer than 2^31 blocks, so the divisions can be narrow.
  const unsigned slices = S::slices(scores);
  const unsigned tiles = ceil_div(scores.queries, S::kRows);
  const unsigned heads = scores.heads;
  const unsigned tile = blockIdx.x / slices;
  const int channel = blockIdx.x % slices * S::kWidth;
  const int row = tile / tiles / heads;
  const int head = tile / tiles % heads;
  const int first_query = tile % tiles * S::kRows;
  const int keys = scores.keys;
  const int own_row = warp_index() * S::kWarpRows;
  const int own_query = first_query + own_row;

  const HeadView<T> q = head_of<T>(scores, scores.q, scores.queries, row, head);
  const HeadView<T> k = head_of<T>(scores, scores.k, keys, row, head);
  const HeadView<T> v = head_of<T>(scores, scores.v, keys, row, head).from(0, channel);
  const A* const key_bias = scores.key_bias_of<A>(row, head);
  const auto load_step = [&](auto& step, int key) {
    load_tile<kThreads>(step.k, k.from(key));
    load_tile<kThreads>(step.v, v.from(key));
    load_line(step.key_bias, key_bias + key, scores.padded_keys - key, A(-INFINITY), threadIdx.x);
  };
  PairBiases<T, Rows::kQueries, S::kStrips, S::kStep> pair_biases(scores, row, head, own_query);
  load_tile<kThreads>(shared.q, q.from(first_query));
  load_step(shared.steps[0], 0);
  pair_biases.fetch(0);
  finish_copies();

  const Queries<S> queries(shared.q[own_row]);
  const A scale = scale_of<A>(scores) * A(kLog2E);
  // Starting from the lowest finite number, hidden keys give exp(-inf) and never exp(-inf + inf).
  A maximum[kLines];
  unrolled<kLines>([&](int line) { maximum[line] = -kLargest<A>; });
  A sum[kLines] = {};  // of this lane's columns
  Fragment<A, S::kStrips, S::kWidth> out;
  int current = 0;
  for (int key = 0; key < keys; key += S::kStep, current ^= 1) {
    auto& step = shared.steps[current];
    const int next = key + S::kStep;
    if (next < keys) {
      load_step(shared.steps[current ^ 1], next);
    }
    Square weights;
    if (S::is_sliced(scores)) {
      add_row_products(weights, q.from(own_query), k.from(key));
    } else {
      add_row_products(weights, queries, step.k[0], scores.width);
    }
    weights.for_each([&](int, int place, A& score) {
      score = fma(score, scale, load_packet<2>(step.key_bias + Square::col_of(place / 2 * 2))[place % 2]);
    });
    pair_biases.add_to(weights, key);
    pair_biases.fetch(next < keys ? next : key);

    A highest[kLines];
    A decay[kLines];
    unrolled<kLines>([&](int line) { highest[line] = maximum[line]; });
    weights.for_each([&](int line, int, A score) { highest[line] = fmax(highest[line], score); });
    unrolled<kLines>([&](int line) {
      highest[line] = warp_max<4>(highest[line]);
      decay[line] = fast_exp2(maximum[line] - highest[line]);
      maximum[line] = highest[line];
      sum[line] *= decay[line];
    });
    if constexpr (!kSumsStepsApart<T>) {
      out.for_each([&](int line, int, A& value) { value *= decay[line]; });
    }
    weights.for_each([&](int line, int, A& score) {
      score = fast_exp2(score - maximum[line]);
      sum[line] += score;
    });
    T* const spare = shared.spare[sizeof(T) == 2 ? 0 : own_row];
    if constexpr (kSumsStepsApart<T>) {
      Fragment<A, S::kStrips, S::kWidth> term;
      add_weighted(term, weights, step.v[0], spare, kStride<T, S::kStep>);
      out.for_each([&](int line, int place, A& value) { value = fma(value, decay[line], term(line, place)); });
    } else {
      add_weighted(out, weights, step.v[0], spare, kStride<T, S::kStep>);
    }
    finish_copies();
  }

  A inverse[kLines];
  unrolled<kLines>([&](int line) {
    const A total = warp_sum<4>(sum[line]);
    inverse[line] = total == 0 ? A(0) : 1 / total;
    const int query = own_query + Square::row_of(line);
    if (scores.softmax && query < scores.queries && channel == 0 && Square::col_of(0) == 0) {
      const int64_t index = int64_t{row * heads + head} * scores.queries + query;
      store(static_cast<A*>(scores.softmax) + 2 * index, {maximum[line], inverse[line]}, 2);
    }
  });
  out.for_each([&](int line, int, A& value) { value *= inverse[line]; });
  write_results<S>(scores, out, shared.q[own_row],
                   head_of<T>(scores, scores.out, scores.queries, row, head).from(own_query, channel));
}

}  // namespace

// The backward sums a bias's gradient over all rows in one launch.
int64_t chunk_rows(int64_t rows, int64_t row_bytes, bool training) {
  return training ? rows : even_chunk(rows, row_bytes, kChunkBytesPerMultiprocessor * device_limits().multiprocessors);
}

bool keeps_ungated() { return true; }

int64_t forward_workspace_bytes(const Attention& attention) { return packed_bytes(attention, Rows::kQueries); }

void forward(const Attention& attention, void* workspace, void* stream) {
  dispatch_width(attention, [&](auto element, auto width) {
    using S = decltype(shape_of<decltype(element), decltype(width)::value>());
    const Grid grid = {attention.rows * attention.heads * ceil_div(attention.queries, S::kRows) * S::slices(attention)};
    launch({"gate_attention's forward", grid, kThreads, sizeof(Shared<S>), stream}, forward_kernel<S>,
           pack_biases(attention, Rows::kQueries, workspace, stream));
  });
}

}  // namespace fusedops::gate_attention

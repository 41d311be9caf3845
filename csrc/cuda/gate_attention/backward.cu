// The backward of ops/gate_attention/kernels.h, in the terms of backward.cuh:
//   d_q = d_s @ k / sqrt(C),   d_k = d_s^T @ q / sqrt(C),   d_v = p^T @ g
//
// Five products for each tile. A block takes one head of one row: for each tile of keys it passes over all the queries,
// with d_k and d_v in registers and its sums of d_q in a workspace of its own. Where that leaves multiprocessors idle,
// the keys are dealt into parts, whose sums are then added in order. Nothing is added atomically, so the bits are the
// same in every run.
#include "cuda/gate_attention/backward.cuh"

#include <algorithm>

#include "cuda/gate_attention/shapes.cuh"

namespace fusedops::gate_attention {
namespace {

// The queries whose p and d_s are in registers at once.
constexpr int kMostColumns = 32;

// float and double stay within the 64 KiB of shared memory of compute capability 7.5.
template <class T, int Width>
constexpr auto shape_of() {
  if constexpr (sizeof(T) > 2) {
    return Shape<T, Width, 1, Width == kWidestTile<T> ? 16 : 32, 2>{};
  } else if constexpr (Width == 32) {
    return Shape<T, Width, 2, 32, 2>{};
  } else if constexpr (Width == 64) {
    return Shape<T, Width, 1, 32, 2>{};
  } else {
    return Shape<T, Width, 1, 16, 2>{};
  }
}

template <class S, class T = typename S::T>
struct Shared {
  struct Step {
    Tile<T, S::kStep, S::kWidth> q;
    Tile<T, S::kStep, S::kWidth> g;
    StepStatistics<Acc<T>, S::kStep> statistics;
  };

  Tile<T, S::kRows, S::kWidth> k;
  Tile<T, S::kRows, S::kWidth> v;
  Tile<T, S::kRows, S::kStep> d_scores;
  Step steps[2];
};

// A task is one part of the keys, for one slice of one head of one row.
struct Plan {
  int slices;
  int parts;
  int64_t tasks;
  int64_t blocks;     // with several parts, one for each task
  int64_t sums_size;  // of each block's sums of d_q, [queries in whole steps, width], or 0 if there is one tile of keys
  int width;
};

template <class S>
Plan make_plan(const Attention& attention) {
  const int64_t resident = int64_t{S::kBlocks} * device_limits().multiprocessors;
  const int64_t slices = S::slices(attention);
  const int64_t heads = attention.rows * attention.heads * slices;
  const int64_t tiles = ceil_div(attention.keys, S::kRows);
  const int64_t parts = ceil_div(tiles, ceil_div(tiles, std::max<int64_t>(resident / heads, 1)));
  const int64_t sums_size = tiles > 1 ? round_up(attention.queries, S::kStep) * S::kWidth : 0;
  return {int(slices), int(parts), heads * parts, std::min(heads * parts, resident), sums_size, S::kWidth};
}

template <class S>
class Task {
 public:
  using T = typename S::T;
  using A = Acc<T>;

  __device__ __forceinline__ Task(const Scores& scores, const Gradients& grads, const Statistics& statistics,
                                  const Plan& plan, A* all_sums, int64_t task)
      : scores_(scores),
        grads_(grads),
        statistics_(statistics),
        plan_(plan),
        shared_(*shared_memory<Shared<S>>()),
        sums_(all_sums + blockIdx.x * plan.sums_size),
        first_key_(task % plan.parts * S::kRows),
        channel_(S::is_sliced(scores) ? task / plan.parts % plan.slices * S::kWidth : 0),
        row_and_head_(task / plan.parts / plan.slices),
        row_(row_and_head_ / int(scores.heads)),
        head_(row_and_head_ - row_ * int(scores.heads)),
        scale_(scale_of<A>(scores)) {}

  __device__ __forceinline__ void run() {
    for (int key = first_key_; key < int(scores_.keys); key += plan_.parts * S::kRows) {
      run_keys(key);
    }
  }

 private:
  static constexpr int kColumns = S::kStep < kMostColumns ? S::kStep : kMostColumns;
  using Square = Fragment<A, S::kStrips, kColumns>;
  using Slice = Fragment<A, S::kStrips, S::kWidth>;
  // A step's d_q is shared among the warps by strips of queries, and then by channels.
  static constexpr int kQueryStrips = S::kStep / kStripRows;
  static constexpr int kQueryCols = S::kWidth * kQueryStrips / kWarps;

  __device__ __forceinline__ HeadView<T> query_side(const void* array) const {
    return head_of<T>(scores_, array, scores_.queries, row_, head_);
  }

  __device__ __forceinline__ HeadView<T> key_side(const void* array) const {
    return head_of<T>(scores_, array, scores_.keys, row_, head_);
  }

  __device__ __forceinline__ void load_step(int index, int query) {
    auto& step = shared_.steps[index];
    load_tile<kThreads>(step.q, query_side(scores_.q).from(query, channel_));
    load_tile<kThreads>(step.g, query_side(grads_.out).from(query, channel_));
    step.statistics.load(statistics_, row_and_head_, query);
  }

  __device__ __forceinline__ void run_keys(int key) {
    const int own_row = warp_index() * S::kWarpRows;
    const int own_key = key + own_row;
    __syncthreads();
    load_tile<kThreads>(shared_.k, key_side(scores_.k).from(key, channel_));
    load_tile<kThreads>(shared_.v, key_side(scores_.v).from(key, channel_));
    load_step(0, 0);
    PairBiases<T, Rows::kKeys, S::kStrips, kColumns> pair_biases(scores_, row_, head_, own_key);
    pair_biases.fetch(0);
    A key_bias[Square::kLines];
    unrolled<Square::kLines>([&](int line) {
      const int index = own_key + Square::row_of(line);
      key_bias[line] = index < scores_.keys ? scores_.key_bias_of<A>(row_, head_)[index] : A(-INFINITY);
    });
    finish_copies();

    const LeftRows<T, S::kStrips, S::kWidth> keys(shared_.k[own_row]);
    const LeftRows<T, S::kStrips, S::kWidth> values(shared_.v[own_row]);
    const A scale_in_bits = scale_ * A(kLog2E);
    Slice d_k;
    Slice d_v;
    const int queries = scores_.queries;
    int current = 0;
    for (int query = 0; query < queries; query += S::kStep, current ^= 1) {
      auto& step = shared_.steps[current];
      const bool has_next = query + S::kStep < queries;
      if (has_next) {
        load_step(current ^ 1, query + S::kStep);
      }
      unrolled<S::kStep / kColumns>([&](int piece) {
        const int first = piece * kColumns;
        const auto multiply = [&](Square& sums, const auto& left, const void* lefts, auto& right, const void* rights) {
          if (S::is_sliced(scores_)) {
            add_row_products(sums, key_side(lefts).from(own_key), query_side(rights).from(query + first));
          } else {
            add_row_products(sums, left, right[first], scores_.width);
          }
        };
        Square p;
        Square d;
        multiply(p, keys, scores_.k, step.q, scores_.q);
        p.for_each([&](int line, int, A& score) { score = fma(score, scale_in_bits, key_bias[line]); });
        pair_biases.add_to(p, query + first);
        pair_biases.fetch(has_next || first + kColumns < S::kStep ? query + first + kColumns : 0);
        multiply(d, values, scores_.v, step.g, grads_.out);
        step.statistics.apply(p, d, first);
        T* const own_corner = shared_.d_scores[own_row] + first;
        add_weighted(d_v, p, step.g[first], own_corner, kStride<T, S::kStep>);
        add_weighted(d_k, d, step.q[first], own_corner, kStride<T, S::kStep>);
        if constexpr (sizeof(T) == 2) {  // add_weighted has left the others there
          d.store_to(own_corner, kStride<T, S::kStep>);
        }
      });
      if (grads_.q) {
        add_to_queries(key, query);
      }
      finish_copies();
    }

    d_k.for_each([&](int, int, A& value) { value *= scale_; });
    write_keys(grads_.k, d_k, shared_.k[own_row], own_key);
    write_keys(grads_.v, d_v, shared_.v[own_row], own_key);
  }

  // Each thread reads back only the sums that it wrote.
  __device__ __forceinline__ void add_to_queries(int key, int query) {
    const int first_row = warp_index() % kQueryStrips * kStripRows;
    const int first_col = warp_index() / kQueryStrips * kQueryCols;
    A* const sums = sums_ + int64_t{query + first_row} * S::kWidth + first_col;
    Fragment<A, 1, kQueryCols> earlier;
    const auto load_earlier = [&] {
      earlier.for_each_pair([&](int row, int col, A& first, A& second) {
        const auto pair = load_packet<2>(sums + row * S::kWidth + col);
        first = pair[0];
        second = pair[1];
      });
    };
    // The product hides the loads, except beside the widest d_k and d_v, which leave no registers for that.
    constexpr bool kLoadsAhead = S::kWidth < 128;
    if (kLoadsAhead && key != first_key_) {
      load_earlier();
    }
    __syncthreads();
    Fragment<A, 1, kQueryCols> d_q;
    add_transposed(d_q, shared_.d_scores, first_row, shared_.k, first_col);
    if (!kLoadsAhead && key != first_key_) {
      load_earlier();
    }
    d_q.for_each([&](int line, int place, A& value) { value = fma(value, scale_, earlier(line, place)); });
    if (plan_.parts > 1 || key + S::kRows < int(scores_.keys)) {
      d_q.store_to(sums, S::kWidth);
      return;
    }
    const HeadView<T> target = query_side(grads_.q).from(query + first_row, channel_ + first_col);
    d_q.for_each_pair([&](int row, int col, A first, A second) {
      store(target.at(row, col), {first, second}, target.count_at(row, col));
    });
  }

  __device__ __forceinline__ void write_keys(void* array, Slice& sums, T* own_rows, int own_key) const {
    if (array) {
      const HeadView<T> target = key_side(array).from(own_key, channel_);
      for_each_vector(sums, own_rows, [&](int, int row, int col, const auto& packet) {
        store_packet(target.at(row, col), packet, target.count_at(row, col));
      });
    }
  }

  const Scores& scores_;
  const Gradients& grads_;
  const Statistics& statistics_;
  const Plan& plan_;
  Shared<S>& shared_;
  A* const sums_;
  const int first_key_;
  const int channel_;
  const int row_and_head_;
  const int row_;
  const int head_;
  const A scale_;
};

template <class S>
__global__ void __launch_bounds__(kThreads, S::kBlocks)
    backward_kernel(const __grid_constant__ Scores scores, const __grid_constant__ Gradients grads,
                    const __grid_constant__ Statistics statistics, const __grid_constant__ Plan plan,
                    Acc<typename S::T>* sums) {
  for (int64_t task = blockIdx.x; task < plan.tasks; task += gridDim.x) {
    Task<S>(scores, grads, statistics, plan, sums, task).run();
  }
}

// d_q from the parts' sums. Block (x, y) takes piece x of the sums of the tasks from y * parts on.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_parts_kernel(const __grid_constant__ Attention attention, const Plan plan, const Acc<T>* sums, void* d_q) {
  constexpr int kCount = kVectorWidth<Acc<T>>;
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kCount;
  if (first >= plan.sums_size) {
    return;
  }
  Acc<T> total[kCount] = {};
  for (int64_t part = 0; part < plan.parts; ++part) {
    const auto packet = load_packet<kCount>(sums + (blockIdx.y * plan.parts + part) * plan.sums_size + first);
    unrolled<kCount>([&](int index) { total[index] += packet[index]; });
  }
  const unsigned slices = plan.slices;
  const unsigned heads = attention.heads;
  const HeadView<T> target =
      head_of<T>(attention, d_q, attention.queries, blockIdx.y / slices / heads, blockIdx.y / slices % heads)
          .from(first / plan.width, blockIdx.y % slices * plan.width + first % plan.width);
  store(target.data, total, target.count_at(0, 0));
}

// The workspace holds the statistics, the packed biases, and then the sums of one kernel at a time.
struct Workspace {
  explicit Workspace(const Attention& attention)
      : padded_queries(round_up(attention.queries, kLineMultiple)),
        packed_start(attention.rows * attention.heads * kStatistics * padded_queries *
                     size_of(acc_dtype(attention.dtype))),
        sums_start(packed_start + packed_bytes(attention, Rows::kKeys)) {}

  int padded_queries;
  int64_t packed_start;
  int64_t sums_start;
};

}  // namespace

int64_t backward_workspace_bytes(const Attention& attention) {
  int64_t sums_bytes = 0;
  dispatch_width(attention, [&](auto element, auto width) {
    const Plan plan = make_plan<decltype(shape_of<decltype(element), decltype(width)::value>())>(attention);
    sums_bytes = plan.blocks * plan.sums_size * sizeof(Acc<decltype(element)>);
  });
  return Workspace(attention).sums_start + std::max(sums_bytes, bias_workspace_bytes(attention));
}

void backward(const Attention& attention, const Gradients& grads, void* stream) {
  const Workspace workspace(attention);
  char* const memory = static_cast<char*>(grads.workspace);
  const Statistics statistics = {memory, workspace.padded_queries};
  prepare_backward(attention, grads, statistics, stream);
  const Scores scores = pack_biases(attention, Rows::kKeys, memory + workspace.packed_start, stream);
  if (grads.q || grads.k || grads.v) {
    dispatch_width(attention, [&](auto element, auto width) {
      using T = decltype(element);
      using S = decltype(shape_of<T, decltype(width)::value>());
      const Plan plan = make_plan<S>(attention);
      Acc<T>* const sums = reinterpret_cast<Acc<T>*>(memory + workspace.sums_start);
      launch({"gate_attention's backward", {plan.blocks}, kThreads, sizeof(Shared<S>), stream}, backward_kernel<S>,
             scores, grads, statistics, plan, sums);
      if (grads.q && plan.parts > 1) {
        const Grid grid = {ceil_div(plan.sums_size, kThreads * kVectorWidth<Acc<T>>), plan.tasks / plan.parts};
        launch({"gate_attention's sum of query gradients", grid, kThreads, 0, stream}, sum_parts_kernel<T>, attention,
               plan, sums, grads.q);
      }
    });
  }
  bias_gradients(attention, scores, grads.out, statistics, memory + workspace.sums_start, stream);
}

}  // namespace fusedops::gate_attention

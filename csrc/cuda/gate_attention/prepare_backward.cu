// The backward's pass over the queries, in the terms of backward.cuh:
//   g = d_out * sigmoid(gate),   d_gate = g * o * (1 - sigmoid(gate)),   mean = g . o
//
// `mean` is the diagonal of a product that is formed just as d_p is. Where one key takes all the attention, o is that
// key's v, so the two have the same bits and d_s is exactly 0. Any remainder would be multiplied by q and k.
#include "cuda/gate_attention/backward.cuh"
#include "cuda/gate_attention/shapes.cuh"

namespace fusedops::gate_attention {
namespace {

constexpr int kWidth = 32;

template <class T>
struct Strip {
  Tile<T, kStripRows, kWidth> o;
  Tile<T, kStripRows, kWidth> g;
};

template <class A>
__device__ __forceinline__ void write_statistics(const Attention& attention, const Statistics& statistics, int64_t line,
                                                 A mean) {
  const int64_t token = line / attention.heads;
  const int64_t row = token / attention.queries;
  const int64_t query = token - row * attention.queries;
  const int64_t row_and_head = line + (row - token) * attention.heads;
  const auto softmax =
      load_packet<2>(static_cast<const A*>(attention.softmax) + 2 * (row_and_head * attention.queries + query), 2);
  const A values[kStatistics] = {softmax[0], softmax[1], mean};
  unrolled<kStatistics>([&](int statistic) {
    A* const target = statistics.line<A>(row_and_head, statistic);
    target[query] = values[statistic];
#pragma unroll 1
    for (int64_t past = query + 1; past >= attention.queries && past < statistics.padded; ++past) {
      target[past] = filler_of<A>(statistic);
    }
  });
}

// The arrays are rows * R * H lines of C channels, and a warp takes a strip of them.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    prepare_kernel(const __grid_constant__ Attention attention, const Gradients grads, const Statistics statistics) {
  using A = Acc<T>;
  using Each = Vectors<T, kStripRows, kWidth, kWarpSize>;
  constexpr int kCount = kVectorWidth<T>;
  Strip<T>& strip = shared_memory<Strip<T>>()[warp_index()];
  const int64_t lines = attention.rows * attention.queries * attention.heads;
  const int64_t first = (int64_t{blockIdx.x} * kWarps + warp_index()) * kStripRows;
  const T* const ungated = static_cast<const T*>(attention.ungated ? attention.ungated : attention.out);

  Fragment<A, 1, kStripRows> dots;
#pragma unroll 1
  for (int64_t channel = 0; channel < attention.width; channel += kWidth) {
    const auto offset_of = [&](int row, int col) { return (first + row) * attention.width + channel + col; };
    const auto count_at = [&](int row, int col) { return first + row < lines ? attention.width - channel - col : 0; };
    Packet<T, kCount> o[Each::kTurns];
    Packet<T, kCount> g[Each::kTurns];
    Packet<T, kCount> gate[Each::kTurns];
    Each::for_each(lane_index(), [&](int turn, int row, int col) {
      const int64_t offset = offset_of(row, col);
      o[turn] = load_packet<kCount>(ungated + offset, count_at(row, col));
      g[turn] = load_packet<kCount>(static_cast<const T*>(grads.out) + offset, count_at(row, col));
      if (attention.gate) {
        gate[turn] = load_packet<kCount>(static_cast<const T*>(attention.gate) + offset, count_at(row, col));
      }
    });
    Each::for_each(lane_index(), [&](int turn, int row, int col) {
      if (attention.gate) {
        A gated[kCount];
        A passed[kCount];
        A d_gate[kCount];
        unrolled<kCount>([&](int index) {
          const A open = gate_opening<T>(gate[turn][index]);
          gated[index] = o[turn][index] * open;
          passed[index] = g[turn][index] * open;
          d_gate[index] = passed[index] * o[turn][index] * (1 - open);
        });
        g[turn] = to_packet<T>(passed);
        const auto write = [&](void* array, const Packet<T, kCount>& packet) {
          if (array) {
            store_packet(static_cast<T*>(array) + offset_of(row, col), packet, count_at(row, col));
          }
        };
        write(grads.out, g[turn]);
        write(grads.gate, to_packet<T>(d_gate));
        write(attention.out, to_packet<T>(gated));
      }
      store_packet(strip.o[row] + col, o[turn]);
      store_packet(strip.g[row] + col, g[turn]);
    });
    __syncwarp();
    add_row_products(dots, LeftRows<T, 1, kWidth>(strip.o[0]), strip.g[0], attention.width - channel);
    __syncwarp();
  }

  // Lane 4i + i / 2 holds elements i and i + 8 of the diagonal, and hands the second to a neighbour.
  const bool odd = accumulator_row(0) % 2;
  const int owner = accumulator_row(0) / 2;
  const A lower = __shfl_xor_sync(kAllLanes, odd ? dots(1, 3) : dots(1, 2), 1);
  const bool is_upper = lane_index() % 4 == owner;
  const int64_t line = first + accumulator_row(is_upper ? 0 : 2);
  if (lane_index() % 4 / 2 == owner / 2 && line < lines) {
    write_statistics(attention, statistics, line, is_upper ? (odd ? dots(0, 1) : dots(0, 0)) : lower);
  }
}

}  // namespace

void prepare_backward(const Attention& attention, const Gradients& grads, const Statistics& statistics, void* stream) {
  const Grid grid = {ceil_div(attention.rows * attention.queries * attention.heads, kWarps * kStripRows)};
  dispatch_dtype(attention.dtype, [&](auto element) {
    using T = decltype(element);
    launch({"gate_attention's gate gradient", grid, kThreads, kWarps * sizeof(Strip<T>), stream}, prepare_kernel<T>,
           attention, grads, statistics);
  });
}

}  // namespace fusedops::gate_attention

// A block's square tile of scores. Every kernel gets it here, and so gets the same bits.
//
// Each warp has 16 queries against all the tile's keys. Shared memory holds `Width` channels at a time: a wider head is
// multiplied slice by slice, and its results are split among blocks by slice.
#pragma once

#include <cmath>
#include <cstddef>

#include "cuda/common/launch.cuh"
#include "cuda/gate_attention/products.cuh"
#include "ops/gate_attention/kernels.h"

namespace fusedops::gate_attention {

// The tile is 64 x 64 for half types, or 32 registers a lane, and 32 x 32 for float and double. The most shared memory
// that any kernel then takes is 72 KiB. Several blocks fit on a multiprocessor and hide each other's loads.
template <class T>
constexpr int kTile = sizeof(T) == 2 ? 64 : 32;

template <class T>
constexpr int kThreads = kTile<T> / kWarpRows * kWarpSize;

// The blocks that should share a multiprocessor's 65,536 registers, given how many a thread needs to avoid spills.
template <class T, int Width>
constexpr int kForwardBlocks = 65536 / kThreads<T> / (Width * sizeof(Acc<T>) > 128 ? 168 : 128);

template <class T, int Width>
constexpr int kBackwardBlocks = 65536 / kThreads<T> / (Width * sizeof(Acc<T>) > 128 ? 255 : 168);

// Calls body(T{}, the slice width as a constant).
template <class Body>
void dispatch_shape(const Attention& attention, Body body) {
  dispatch_dtype(attention.dtype, [&](auto element) {
    if constexpr (sizeof(element) == 2) {
      if (attention.width > 32) {
        return body(element, std::integral_constant<int, 64>{});
      }
    }
    return body(element, std::integral_constant<int, 32>{});
  });
}

// The first query and key of a tile.
struct Position {
  int64_t row;
  int64_t head;
  int64_t query;
  int64_t key;
};

template <class T, int Width>
struct Shared {
  static constexpr int kSize = kTile<T>;
  using PairTile = Tile<Acc<T>, kSize, kSize, 8>;  // a padding of 8 spreads the lanes' pairs over the banks

  Tile<T, kSize, Width> q;
  Tile<T, kSize, Width> k;
  Tile<T, kSize, Width> v;
  Acc<T> key_bias[kSize];
  union {
    PairTile pair_bias;
    Tile<T, kSize, kSize, 8> stored_pair_bias;
  };
  Tile<T, kSize, Width> g;
  Tile<T, kSize, kSize> weights;
  Tile<T, kSize, kSize> d_scores;

  // For the kernels that use the tiles only as far as g, and the spare tile of add_weighted.
  static constexpr size_t row_pass_bytes() { return sizeof(Shared) - (sizeof(T) == 2 ? 2 : 1) * sizeof(weights); }
};

// One head's share of an array of [rows, length, H, C], from some position and channel on.
template <class T>
struct HeadView {
  T* data;
  int64_t stride;
  int rows;  // how many exist, up to a tile
  int cols;
};

// Starts to fill `Cols` columns of a tile, with zeros around what exists.
template <int Cols, int Threads, class T, class Target>
__device__ __forceinline__ void load_tile(Target& tile, const HeadView<T>& source) {
  constexpr int kPerRow = Cols / kVectorWidth<T>;
  const int col = threadIdx.x % kPerRow * kVectorWidth<T>;
#pragma unroll 1
  for (int row = threadIdx.x / kPerRow; row < Threads / kWarpSize * kWarpRows; row += Threads / kPerRow) {
    copy_to_shared(tile[row] + col, source.data + row * source.stride + col, row < source.rows ? source.cols - col : 0);
  }
}

template <class A>
__device__ __forceinline__ A bias_at(const Bias& bias, int64_t index) {
  if (bias.is_boolean) {
    return static_cast<const uint8_t*>(bias.data)[index] ? A(0) : A(-INFINITY);
  }
  switch (bias.dtype) {
    case DType::kFloat64:
      return A(static_cast<const double*>(bias.data)[index]);
    case DType::kFloat32:
      return static_cast<const float*>(bias.data)[index];
    case DType::kBFloat16:
      return widen(static_cast<const BFloat16*>(bias.data)[index]);
    default:
      return widen(static_cast<const Float16*>(bias.data)[index]);
  }
}

// Which operands differ from those of the block's previous tile.
struct Changed {
  bool queries;
  bool keys;
};

template <class T, int Width>
class Scores {
 public:
  using A = Acc<T>;
  static constexpr int kSize = kTile<T>;
  using Square = Fragment<A, kSize>;
  using Slice = Fragment<A, Width>;

  __device__ __forceinline__ explicit Scores(const Attention& attention)
      : shared(*shared_memory<Shared<T, Width>>()), scale(A(1) / sqrt(A(attention.width))), attention_(attention) {
    for (int index = 0; index < attention.bias_count; ++index) {
      const Bias& bias = attention.biases[index];
      if (bias.strides.query != 0) {
        const bool plain = pairs_ == kNone && !bias.is_boolean && bias.strides.key == 1;
        pairs_ = plain && bias.dtype == kDTypeOf<A> ? kCopied : plain && bias.dtype == kDTypeOf<T> ? kStored : kSummed;
        pair_index_ = index;
      }
    }
  }

  static __host__ __device__ int64_t slices(const Attention& attention) { return ceil_div(attention.width, Width); }

  // One block for each slice of each tile along `length`, in each head.
  static Grid grid(const Attention& attention, int64_t length) {
    return {attention.rows * attention.heads * ceil_div(length, kSize) * slices(attention)};
  }

  struct Share {
    int64_t row;
    int64_t head;
    int64_t first;  // query or key
    int64_t channel;
  };

  // This block's part of such a grid. A grid has fewer than 2^31 blocks, so the divisions can be narrow.
  __device__ __forceinline__ Share share(int64_t length) const {
    const unsigned slice_count = slices(attention_);
    const unsigned tiles = ceil_div(length, kSize);
    const unsigned heads = attention_.heads;
    const unsigned tile = blockIdx.x / slice_count;
    return {tile / tiles / heads, tile / tiles % heads, int64_t{tile % tiles} * kSize,
            int64_t{blockIdx.x % slice_count} * Width};
  }

  __device__ __forceinline__ HeadView<T> query_side(const void* array, const Position& at, int64_t channel) const {
    return view(array, at, attention_.queries, at.query, channel);
  }

  __device__ __forceinline__ HeadView<T> key_side(const void* array, const Position& at, int64_t channel) const {
    return view(array, at, attention_.keys, at.key, channel);
  }

  // The place in [rows, H, R] of one of this lane's two queries, or -1 past the last query.
  __device__ __forceinline__ int64_t query_index(const Position& at, int half) const {
    const int64_t query = at.query + Square::row_of(half);
    return query < attention_.queries ? (at.row * attention_.heads + at.head) * attention_.queries + query : -1;
  }

  // Adds the scores, with -inf past the last key, to zeros in `scores`; and, if `Backward`, g @ v^T to `d_weights`.
  // Leaves the slices of q, k, v and g that start at `channel` in shared memory.
  template <bool Backward>
  __device__ __forceinline__ void compute(const Position& at, Changed changed, int64_t channel, const void* g,
                                          Square& scores, Square& d_weights) const {
    const bool sliced = attention_.width > Width;
    const int64_t end = round_up(attention_.width, Width);
    // Slices are multiplied in one order everywhere, so any but the last must be loaded once more.
#pragma unroll 1
    for (int64_t step = 0; step < (channel + Width < end ? end + Width : end); step += Width) {
      const int64_t first = step < end ? step : channel;
      __syncthreads();
      if (sliced || changed.queries) {
        load_slice(shared.q, query_side(attention_.q, at, first));
        if constexpr (Backward) {
          load_slice(shared.g, query_side(g, at, first));
        }
      }
      if (sliced || changed.keys) {
        load_slice(shared.k, key_side(attention_.k, at, first));
        load_slice(shared.v, key_side(attention_.v, at, first));
      }
      if (step == 0) {
        load_biases(at, changed);
      }
      ptx::cp_async_commit();
      ptx::cp_async_wait<0>();
      __syncthreads();
      if (step < end) {
        const int depth = at_most(attention_.width - step, Width);
        add_row_products(scores, shared.q, shared.k, depth);
        if constexpr (Backward) {
          add_row_products(d_weights, shared.g, shared.v, depth);
        }
      }
    }
    scores.for_each_pair([&](int, int, int col, A& first, A& second) {
      const Packet<A, 2> bias = load_packet<2>(shared.key_bias + col);
      first = fma(first, scale, bias[0]);
      second = fma(second, scale, bias[1]);
    });
    if (sizeof(T) == 2 && pairs_ == kStored) {
      add_tile(scores, shared.stored_pair_bias);
    } else if (pairs_ != kNone) {
      add_tile(scores, shared.pair_bias);
    }
  }

  // Writes the part of `sums` that exists.
  static __device__ __forceinline__ void store_slice(const HeadView<T>& target, Slice& sums, A factor) {
    sums.for_each_pair([&](int, int row, int col, A first, A second) {
      if (row < target.rows) {
        store(target.data + row * target.stride + col, {first * factor, second * factor}, target.cols - col);
      }
    });
  }

  Shared<T, Width>& shared;
  const A scale;

 private:
  // How the biases that vary with the query reach shared memory. A single one of type Acc or T is copied as it is.
  enum Pairs { kNone, kCopied, kStored, kSummed };

  static __device__ __forceinline__ int at_most(int64_t count, int limit) { return count < limit ? int(count) : limit; }

  __device__ __forceinline__ HeadView<T> view(const void* array, const Position& at, int64_t length, int64_t first,
                                              int64_t channel) const {
    const int64_t stride = attention_.heads * attention_.width;
    T* const data = static_cast<T*>(const_cast<void*>(array));
    return {data + (at.row * length + first) * stride + at.head * attention_.width + channel, stride,
            at_most(length - first, kSize), at_most(attention_.width - channel, Width)};
  }

  static __device__ __forceinline__ void load_slice(Tile<T, kSize, Width>& tile, const HeadView<T>& source) {
    load_tile<Width, kThreads<T>>(tile, source);
  }

  template <class Source>
  static __device__ __forceinline__ void add_tile(Square& scores, Source& tile) {
    scores.for_each_pair([&](int, int row, int col, A& first, A& second) {
      const auto bias = load_packet<2>(tile[row] + col);
      first += bias[0];
      second += bias[1];
    });
  }

  __device__ __forceinline__ int64_t corner(const Bias& bias, const Position& at) const {
    return attention_.offset(bias.strides, at.row, at.head) + at.query * bias.strides.query + at.key * bias.strides.key;
  }

  __device__ __forceinline__ void load_biases(const Position& at, Changed changed) const {
    const int rows = at_most(attention_.queries - at.query, kSize);
    const int cols = at_most(attention_.keys - at.key, kSize);
    const auto copy = [&](auto& tile, auto element) {
      using S = decltype(element);
      const Bias& bias = attention_.biases[pair_index_];
      S* const data = static_cast<S*>(const_cast<void*>(bias.data));
      load_tile<kSize, kThreads<T>>(tile, HeadView<S>{data + corner(bias, at), bias.strides.query, rows, cols});
    };
    if (pairs_ == kCopied) {
      copy(shared.pair_bias, A{});
    } else if (sizeof(T) == 2 && pairs_ == kStored) {
      copy(shared.stored_pair_bias, T{});
    }

    // Each thread keeps to one column, so it reads back only what it wrote.
    const int col = threadIdx.x % kSize;
    const int first_row = threadIdx.x / kSize;
    const bool sums_keys = changed.keys && first_row == 0;
    A key_bias = col < cols ? A(0) : A(-INFINITY);
    bool first_pair = true;
#pragma unroll 1
    for (int index = 0; index < attention_.bias_count; ++index) {
      const Bias& bias = attention_.biases[index];
      const bool is_pair = bias.strides.query != 0;
      if (is_pair ? pairs_ != kSummed : !sums_keys) {
        continue;
      }
      const int64_t top = corner(bias, at) + col * bias.strides.key;
#pragma unroll 1
      for (int row = first_row; row < (is_pair ? kSize : 1); row += kThreads<T> / kSize) {
        const A value = row < rows && col < cols ? bias_at<A>(bias, top + row * bias.strides.query) : A(0);
        if (is_pair) {
          shared.pair_bias[row][col] = first_pair ? value : shared.pair_bias[row][col] + value;
        } else {
          key_bias += value;
        }
      }
      first_pair &= !is_pair;
    }
    if (sums_keys) {
      shared.key_bias[col] = key_bias;
    }
  }

  const Attention& attention_;
  Pairs pairs_ = kNone;
  int pair_index_ = 0;
};

}  // namespace fusedops::gate_attention

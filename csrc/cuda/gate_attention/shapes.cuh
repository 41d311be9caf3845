// How the forward and the backward cut up the scores.
//
// A block owns kRows lines, 16 * Strips to a warp: queries in the forward, and keys in the backward. It passes over the
// other side in steps of Step. A tile holds Width channels. A head that is wider than the widest tile is split among
// blocks by slice, and each of them forms the whole scores from global memory.
#pragma once

#include <algorithm>
#include <stdexcept>

#include <fusedops/detail/cuda/launch.cuh>

#include "cuda/gate_attention/products.cuh"

namespace fusedops::gate_attention {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kLongestStep = 64;

template <class T>
constexpr int kWidestTile = 256 / sizeof(T);

// Blocks is how many should share a multiprocessor's 65,536 registers: with 2 a thread has 255, with 3 168, with 4 128.
template <class Element, int Width, int Strips, int Step, int Blocks>
struct Shape {
  using T = Element;
  static constexpr int kWidth = Width;
  static constexpr int kStrips = Strips;
  static constexpr int kWarpRows = kStripRows * Strips;
  static constexpr int kRows = kWarps * kWarpRows;
  static constexpr int kStep = Step;
  static constexpr int kBlocks = Blocks;
  static_assert(kLongestStep % Step == 0);

  static __host__ __device__ bool is_sliced(const Attention& attention) {
    return Width == kWidestTile<T> && attention.width > Width;
  }

  static __host__ __device__ int64_t slices(const Attention& attention) {
    return is_sliced(attention) ? ceil_div(attention.width, Width) : 1;
  }
};

// Calls body(T{}, the tile's width as a constant).
template <class Body>
void dispatch_width(const Attention& attention, Body body) {
  if (std::max({attention.rows * attention.heads, attention.queries, attention.keys,
                attention.heads * attention.width}) > kLongestAxis) {
    throw std::runtime_error(
        "on CUDA, the queries, the keys, the channels and the rows times the heads may each number at most 2^30");
  }
  if (size_of(attention.dtype) == 2 && compiled_capability() < 80) {
    throw std::runtime_error("bfloat16 and float16 need a GPU, and a build, of compute capability 8.0 or more");
  }
  dispatch_dtype(attention.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (kWidestTile<T> >= 128) {
      if (attention.width > 64) {
        return body(element, std::integral_constant<int, 128>{});
      }
    }
    if constexpr (kWidestTile<T> >= 64) {
      if (attention.width > 32) {
        return body(element, std::integral_constant<int, 64>{});
      }
    }
    return body(element, std::integral_constant<int, 32>{});
  });
}

}  // namespace fusedops::gate_attention

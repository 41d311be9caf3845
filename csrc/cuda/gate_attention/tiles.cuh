// Tiles in shared memory, and their way from and to one head of an array of [rows, length, H, C].
#pragma once

#include <fusedops/detail/cuda/access.cuh>
#include <fusedops/detail/cuda/reduce.cuh>

#include "ops/gate_attention/kernels.h"

namespace fusedops::gate_attention {

using namespace cuda;

// Queries, keys and channels are counted in 32 bits, which spares the kernels many registers. Offsets are 64-bit.
constexpr int64_t kLongestAxis = 1 << 30;

// An extra 16 bytes in each row spread a column over the banks.
template <class T, int Cols>
constexpr int kStride = Cols + kVectorWidth<T>;

template <class T, int Rows, int Cols>
struct alignas(kVectorBytes) Tile {
  T values[Rows][kStride<T, Cols>];

  __device__ __forceinline__ T* operator[](int row) { return values[row]; }
};

// One head's lines, from some line and channel on. `rows` may be negative.
template <class T>
struct HeadView {
  T* data;
  int stride;
  int rows;
  int cols;
  bool aligned;  // every line consists of whole, aligned vectors

  __device__ __forceinline__ HeadView from(int row, int col = 0) const {
    return {at(row, col), stride, rows - row, cols - col, aligned};
  }

  // How many elements exist from (row, col) on.
  __device__ __forceinline__ int count_at(int row, int col) const { return row < rows ? cols - col : 0; }
  __device__ __forceinline__ T* at(int row, int col) const { return data + int64_t{row} * stride + col; }
};

template <class T>
__device__ __forceinline__ HeadView<T> head_of(const Attention& attention, const void* array, int length, int row,
                                               int head) {
  const int width = attention.width;
  const int stride = int(attention.heads) * width;
  T* const data = static_cast<T*>(const_cast<void*>(array));
  return {data + int64_t{row} * length * stride + head * width, stride, length, width,
          is_aligned(array) && width % kVectorWidth<T> == 0};
}

// Deals the vectors of a [Rows, Cols] tile to `Threads` threads, and calls body(turn, row, col) for those of `rank`.
template <class T, int Rows, int Cols, int Threads>
struct Vectors {
  static constexpr int kPerRow = Cols / kVectorWidth<T>;
  static constexpr int kRowsPerTurn = Threads / kPerRow;
  static constexpr int kTurns = (Rows + kRowsPerTurn - 1) / kRowsPerTurn;

  template <class Body>
  static __device__ __forceinline__ void for_each(unsigned rank, Body body) {
    // Eight lanes are served together. Where they span two rows, rows that lie 4 apart have no bank in common.
    const unsigned line = rank / kPerRow;
    const int first_row = kPerRow == 4 ? line / 8 * 8 + line % 2 * 4 + line % 8 / 2 : line;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int row = first_row + turn * kRowsPerTurn;
      if (Rows % kRowsPerTurn == 0 || row < Rows) {
        body(turn, row, int(rank % kPerRow * kVectorWidth<T>));
      }
    }
  }
};

// The block starts to fill a tile, with zeros around what exists. The source's first element must exist.
template <int Threads, class T, int Rows, int Cols>
__device__ __forceinline__ void load_tile(Tile<T, Rows, Cols>& tile, const HeadView<T>& source) {
  using Each = Vectors<T, Rows, Cols, Threads>;
  if (source.aligned) {
    Each::for_each(threadIdx.x, [&](int, int row, int col) {
      const bool exists = row < source.rows && col < source.cols;
      ptx::cp_async(tile[row] + col, exists ? source.at(row, col) : source.data, exists ? kVectorBytes : 0);
    });
    return;
  }
#pragma unroll 2
  for (unsigned index = threadIdx.x; index < Rows * Cols; index += Threads) {
    const int row = index / Cols;
    const int col = index % Cols;
    tile[row][col] = row < source.rows && col < source.cols ? *source.at(row, col) : T{};
  }
}

// Arrays with a number for each key or query have lines of whole vectors.
constexpr int kLineMultiple = 4;

// Threads of a `rank` below Count / kVectorWidth start to copy such a line, with `filler` past its `available` numbers.
template <class A, int Count>
__device__ __forceinline__ void load_line(A (&line)[Count], const A* source, int available, A filler, unsigned rank) {
  constexpr int kWidth = kVectorWidth<A>;
  if (rank >= Count / kWidth) {
    return;
  }
  const int first = rank * kWidth;
  if (first < available) {
    ptx::cp_async(line + first, source + first, kVectorBytes);
  } else {
#pragma unroll
    for (int index = 0; index < kWidth; ++index) {
      line[first + index] = filler;
    }
  }
}

// Makes the copies that the block has started visible to all its threads.
__device__ __forceinline__ void finish_copies() {
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
  __syncthreads();
}

}  // namespace fusedops::gate_attention

// Fetches what a kernel will need next while its arithmetic is busy with something else.
//
// A core keeps only about ten cache misses in flight, so a burst of prefetches stalls it just as the loads would.
// Instead the lines are listed here, and an inner loop takes one off the list every few dozen cycles.
#pragma once

#include <algorithm>
#include <utility>

#include <fusedops/detail/cpu/vec.h>
#include <fusedops/detail/shared/matrix.h>

namespace fusedops::cpu {

class Lookahead {
 public:
  // Lists the lines of a matrix with contiguous rows or columns, as far as there is room. It may be absent or empty.
  // With `parts`, only that share of them.
  FUSEDOPS_INLINE void add(const Matrix& block, int64_t part = 0, int64_t parts = 1) {
    const Matrix matrix = block.col_stride == 1 ? block : block.transposed();
    if (matrix && matrix.col_stride == 1 && matrix.rows > 0 && matrix.cols > 0) {
      const int64_t first = matrix.rows * part / parts;
      add_rows(matrix.row_range(first, 1).data, matrix.rows * (part + 1) / parts - first,
               matrix.cols * size_of(matrix.dtype), matrix.row_stride * size_of(matrix.dtype));
    }
  }

  void clear() { next_ = count_ = 0; }

  // Takes up to `most` lines off the list, for a loop to `fetch`.
  std::pair<const uint64_t*, int64_t> take(int64_t most) {
    const int64_t count = std::min(most, count_ - next_);
    return {lines_ + std::exchange(next_, next_ + count), count};
  }

  // Into the L2 cache.
  static FUSEDOPS_INLINE void fetch(uint64_t line) { __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2); }

  FUSEDOPS_INLINE void fetch_next(int64_t most) {
    const auto [lines, count] = take(most);
    for (int64_t index = 0; index < count; ++index) {
      fetch(lines[index]);
    }
  }

 private:
  static constexpr uint64_t kLineBytes = 64;
  // A quarter of an L2 cache, which has 1 MiB or more beside AVX-512, and 512 KiB beside AVX2.
  static constexpr int64_t kCapacity = kVectorBytes == 64 ? 4096 : 2048;

  __attribute__((noinline)) void add_rows(const void* data, int64_t rows, int64_t bytes, int64_t stride) {
    const uint64_t begin = reinterpret_cast<uintptr_t>(data);
    const int64_t lines = ceil_div(begin % kLineBytes + bytes, kLineBytes);
    if (stride == bytes) {
      append(begin, kLineBytes, ceil_div(rows * bytes, kLineBytes));
    } else if (lines < kLanes<uint64_t>) {
      for (int64_t line = 0; line < lines; ++line) {
        append(begin + line * kLineBytes, stride, rows);
      }
    } else {
      for (int64_t row = 0; row < rows; ++row) {
        append(begin + row * stride, kLineBytes, lines);
      }
    }
  }

  FUSEDOPS_INLINE void append(uint64_t first, uint64_t step, int64_t count) {
    const int64_t end = std::min(count_ + count, kCapacity);
    Vec<uint64_t> addresses = first + step * bit_cast<Vec<uint64_t>>(lane_indices<uint64_t>());
    for (int64_t index = count_; index < end; index += kLanes<uint64_t>) {
      std::memcpy(lines_ + index, &addresses, sizeof(addresses));
      addresses += step * kLanes<uint64_t>;
    }
    count_ = end;
  }

  int64_t next_ = 0;
  int64_t count_ = 0;
  uint64_t lines_[kCapacity + kLanes<uint64_t>];
};

}  // namespace fusedops::cpu

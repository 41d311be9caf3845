// What the row kernels share: they walk through their matrices a few rows at a time, in the type T of the arithmetic.
#pragma once

#include <algorithm>

#include <fusedops/detail/cpu/column_sums.h>
#include <fusedops/detail/cpu/pack.h>
#include <fusedops/detail/cpu/threads.h>

namespace fusedops::cpu {

// How the rows of a [rows, cols] matrix are dealt out.
struct RowBlocks {
  // A block of each of up to five matrices stays in L1.
  static constexpr int64_t kBlockElements = 1536;
  // Bounds the run of additions in T within a column sum.
  static constexpr int64_t kMaxBlockRows = 16;
  // About 4 microseconds of work.
  static constexpr int64_t kWorkerElements = 1 << 14;

  explicit RowBlocks(const Matrix& shape)
      : rows(shape.rows),
        block_rows(std::clamp<int64_t>(kBlockElements / shape.cols, 1, kMaxBlockRows)),
        workers(worker_count(rows, ceil_div(kWorkerElements, shape.cols))) {}

  template <typename Body>
  void for_each(int worker, Body body) const {
    const Range mine = share(rows, worker, workers);
    for (int64_t row = mine.begin; row < mine.end; row += block_rows) {
      body(Range{row, std::min(mine.end, row + block_rows)});
    }
  }

  int64_t rows;
  int64_t block_rows;
  int workers;
};

// Blocks of a matrix with contiguous rows, as T: in place, or through a buffer. Those of an absent matrix are absent.
template <typename T>
class Staged {
 public:
  Staged(const Matrix& matrix, const RowBlocks& blocks)
      : matrix_(matrix),
        buffered_(matrix && matrix.dtype != kDTypeOf<T>),
        buffer_(buffered_ ? blocks.block_rows * matrix.cols : 0) {}

  // Where to put the block's results, which `write` then stores.
  Matrix open(Range rows) const {
    return buffered_ ? Matrix::of(buffer_.data(), rows.size(), matrix_.cols, matrix_.cols) : stored(rows);
  }

  Matrix read(Range rows) const {
    if (buffered_) {
      copy_matrix(stored(rows), open(rows));
    }
    return open(rows);
  }

  void write(Range rows) const {
    if (buffered_) {
      copy_matrix(open(rows), stored(rows));
    }
  }

 private:
  Matrix stored(Range rows) const { return matrix_.row_range(rows.begin, rows.size()); }

  Matrix matrix_;
  bool buffered_;
  Scratch<T> buffer_;
};

// Row `row` of an optional block, or null.
template <typename T>
T* row_or_null(const Matrix& block, int64_t row) {
  return block ? block.at<T>(row) : nullptr;
}

}  // namespace fusedops::cpu

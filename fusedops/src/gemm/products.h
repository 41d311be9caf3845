// The single-threaded products behind gemm.h. T is the type of the sums.
#pragma once

#include <fusedops/detail/cpu/gemm.h>
#include <fusedops/detail/cpu/pack.h>

namespace fusedops::cpu::detail {

// One worker's block of c, and how its sums begin and end.
template <typename T>
struct Destination {
  Matrix c;
  bool accumulate = false;
  const T* bias = nullptr;  // indexed, like the epilogue, by position in the whole result
  FunctionRef<void(const Strip&)> epilogue = {};
  const Matrix* beside = nullptr;  // the options' two, likewise whole
  int64_t row = 0;
  int64_t col = 0;
  int worker = 0;

  Destination block(int64_t first_row, int64_t first_col, int64_t rows, int64_t cols) const {
    return {c.block(first_row, first_col, rows, cols),
            accumulate,
            bias,
            epilogue,
            beside,
            row + first_row,
            col + first_col,
            worker};
  }

  // Whether c itself can hold the running sums.
  bool holds_sums() const { return c.dtype == kDTypeOf<T> && c.col_stride == 1; }

  // Makes `sums` hold what c does, if that is to be added to.
  void begin(const Matrix& sums) const {
    if (accumulate && sums.data != c.data) {
      copy_matrix(c, sums);
    }
  }

  void finish(const Matrix& sums) const {
    for (int64_t index = 0; bias && index < sums.rows; ++index) {
      add_row(bias + col, sums.at<T>(index), sums.cols);
    }
    if (epilogue) {
      epilogue({sums, row, col, worker});
    }
    if (sums.data != c.data) {
      copy_matrix(sums, c);
    }
  }

  // finish, for sums that began at zero.
  void add_and_finish(const Matrix& sums) const {
    for (int64_t index = 0; accumulate && index < sums.rows; ++index) {
      const WideRow<T> previous(c.row_range(index, 1));
      add_row(previous.data(), sums.at<T>(index), sums.cols);
    }
    finish(sums);
  }
};

inline bool multiplies_pairs(const Matrix& a, const Matrix& b) {
  return a.dtype == b.dtype && cpu::multiplies_pairs(a.dtype);
}

// Packs b, and a if need be, and runs the micro-kernel.
template <typename T>
void multiply_packed(const Matrix& a, const Matrix& b, const Destination<T>& out);

// Whether packing a would take much of the time, as in the gradient of a narrow layer's weight. In b^T @ a^T it is
// packed in whole vectors, and fetched ahead.
template <typename T>
bool packs_better_transposed(const Matrix& a, const Matrix& b);

// Whether the depth is so small that writing the result is most of the work.
bool is_shallow(const Matrix& a);

// is_shallow must hold.
template <typename T>
void multiply_shallow(const Matrix& a, const Matrix& b, const Destination<T>& out);

// Whether a has so few rows that packing b would cost more than it saves.
bool has_few_rows(const Matrix& a, const Matrix& b);

// Reads b in place. has_few_rows must hold.
template <typename T>
void multiply_few_rows(const Matrix& a, const Matrix& b, const Destination<T>& out);

}  // namespace fusedops::cpu::detail

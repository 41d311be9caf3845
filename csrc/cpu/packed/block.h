// Scratch memory as a matrix with contiguous rows. One with no elements is absent.
#pragma once

#include <fusedops/detail/cpu/scratch.h>
#include <fusedops/detail/shared/matrix.h>

namespace fusedops::packed {

struct Block {
  Block(DType dtype, int64_t rows, int64_t cols)
      : memory(checked_product({rows, cols, size_of(dtype)})), matrix{memory.data(), dtype, rows, cols, cols} {}

  const cpu::Scratch<char> memory;
  const Matrix matrix;
};

}  // namespace fusedops::packed

// Reads a bias of any dtype, a block at a time.
#pragma once

#include "cpu/attention/tiles.h"

namespace fusedops::attention {

// One head's [R, K] part of a bias. Ranges of keys count from `first_key`.
struct BiasSlice {
  static BiasSlice of(const ScoreGrid& grid, int index, int64_t row, int64_t head, int64_t first_key = 0) {
    const Bias& bias = grid.biases[index];
    return {&bias, grid.offset(bias.strides, row, head) + first_key * bias.strides.key};
  }

  // target = or += a block of it.
  template <typename T>
  void gather(Range queries, Range keys, Rows<T> target, bool add) const;

  // Whether a block is -inf throughout.
  bool hides(Range queries, Range keys) const;

  const Bias* bias;
  int64_t offset;
};

}  // namespace fusedops::attention

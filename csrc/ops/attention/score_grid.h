// The scores that an attention kernel works through, [N, H, R, K], and the biases that are added to them.
#pragma once

#include <fusedops/detail/shared/dtype.h>

namespace fusedops::attention {

// Both limits keep the arguments within the 4 KiB that a CUDA kernel may take.
inline constexpr int kMaxBiases = 16;
inline constexpr int kMaxBatchAxes = 8;  // axes of size 1 do not count

// In elements, and 0 along an axis that broadcasts.
struct Strides {
  int64_t batch[kMaxBatchAxes];
  int64_t head;
  int64_t query;
  int64_t key;  // 0 or 1
};

struct Bias {
  const void* data;
  DType dtype;
  bool is_boolean;  // bytes that stand for 0 (true) and -inf (false); dtype is then unused
  Strides strides;
  void* grad;  // null, or a contiguous array of Acc: zeros, or the sums of earlier chunks
  Strides grad_strides;
};

// No size is 0. A kernel takes rows first_row .. first_row + rows, while biases span all N.
struct ScoreGrid {
  DType dtype;
  int64_t first_row;
  int64_t rows;
  int64_t heads;
  int64_t queries;
  int64_t keys;

  int batch_axes;
  int64_t batch_sizes[kMaxBatchAxes];  // their product is N
  int bias_count;
  Bias biases[kMaxBiases];

  // Where the [R, K] slice of a bias, or of its gradient, starts.
  FUSEDOPS_HOST_DEVICE int64_t offset(const Strides& strides, int64_t row, int64_t head) const {
    int64_t result = head * strides.head;
    int64_t rest = first_row + row;
    for (int axis = batch_axes - 1; axis > 0; --axis) {
      result += rest % batch_sizes[axis] * strides.batch[axis];
      rest /= batch_sizes[axis];
    }
    return result + rest * strides.batch[0];
  }
};

// The rows in each of the fewest equal chunks that take about `limit` bytes at most.
inline int64_t even_chunk(int64_t rows, int64_t row_bytes, int64_t limit) {
  return ceil_div(rows, ceil_div(rows * row_bytes, limit));
}

}  // namespace fusedops::attention

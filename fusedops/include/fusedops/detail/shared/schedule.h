// The rows of a batch of sequences, as the kernels of a recurrence walk them.
#pragma once

#include <fusedops/detail/shared/portable.h>

namespace fusedops {

// Which row each sequence has at each step. Sequences are numbered longest first, so those that a step reaches are
// always the first few. Dense input needs none of the tables.
struct StepSchedule {
  int64_t steps = 0;
  int64_t sequences = 0;
  const int64_t* batch_sizes = nullptr;    // [steps]; without it every sequence reaches every step
  const int64_t* step_rows = nullptr;      // [steps]: the first row of each step, for packed time-major rows
  const int64_t* sequence_rows = nullptr;  // [N]: the first row of each sequence, where they lie end to end
  const int64_t* origins = nullptr;        // [N]: each sequence's number in the caller's order

  FUSEDOPS_HOST_DEVICE int64_t active(int64_t step) const { return batch_sizes ? batch_sizes[step] : sequences; }

  FUSEDOPS_HOST_DEVICE int64_t row(int64_t step, int64_t sequence) const {
    if (sequence_rows) {
      return sequence_rows[sequence] + step;
    }
    return (step_rows ? step_rows[step] : step * sequences) + sequence;
  }

  FUSEDOPS_HOST_DEVICE int64_t origin(int64_t sequence) const { return origins ? origins[sequence] : sequence; }

  // How many steps reach `sequence`.
  FUSEDOPS_HOST_DEVICE int64_t length(int64_t sequence) const {
    int64_t low = batch_sizes ? 0 : steps;
    for (int64_t high = steps; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (batch_sizes[middle] > sequence) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace fusedops

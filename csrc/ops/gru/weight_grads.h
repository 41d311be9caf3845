// What both GRU operators do after a backward walk.
#pragma once

#include "ops/gru/cell.h"
#include "ops/recurrent/recurrence.h"

namespace fusedops::gru {

// The gradients of the gates' weight, [D, 2D], and the candidate's, [D, D].
inline void weight_grads(const Tensor& like, const recurrent::Recurrence& recurrence, const recurrent::Walk& walk,
                         const Matrix& gate_weight, const Matrix& candidate_weight) {
  const int64_t width = recurrence.width();
  const Matrix previous = previous_states(recurrence, walk);
  recurrent::weight_grad(like, previous, walk.projected.col_range(0, 2 * width), gate_weight);
  if (recurrence.last_stage == 0) {
    recurrent::weight_grad(like, previous, walk.stages[0].kept, candidate_weight);
  } else {
    recurrent::weight_grad(like, walk.saved.col_range(Cell::kInner * width, width),
                           walk.projected.col_range(Cell::kCandidate * width, width), candidate_weight);
  }
}

}  // namespace fusedops::gru

// Host code that both GRU operators share, on either device.
#pragma once

#include <fusedops/detail/host/timetable.h>

#include "ops/gru/kernels.h"

namespace fusedops::gru {

// A recurrence on the current stream, with its walks still to be filled in.
Recurrence make_recurrence(const Tensor& like, const Cell& cell, const Timetable& timetable, int64_t width,
                           bool backward);

// Runs it by the device's own loop, or else with a product and a stage for each step.
void run(const Tensor& like, const Recurrence& recurrence, const Timetable& timetable);

// After a backward walk: the gradients of its two weights, in matrices of their shapes.
void weight_grads(const Tensor& like, const Cell& cell, const Walk& walk, const Matrix& gate_weight,
                  const Matrix& candidate_weight);

}  // namespace fusedops::gru

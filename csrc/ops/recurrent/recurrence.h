// Runs a recurrence on either device.
#pragma once

#include <fusedops/detail/host/timetable.h>

#include "ops/recurrent/kernels.h"

namespace fusedops::recurrent {

// A recurrence on the current stream, with its walks still to be filled in. `projection` is P, if a second stage
// projects the first one's result.
Recurrence make_recurrence(const Tensor& like, const Anatomy& anatomy, const Timetable& timetable, int64_t width,
                           std::optional<int64_t> projection, bool backward);

// Runs it by the device's own loop, or else with a product and a task for each stage of each step.
void run(const Tensor& like, const Kernels& kernels, const Recurrence& recurrence, const Timetable& timetable);

// The state before each row, which is the first stage's operand.
Matrix previous_states(const Recurrence& recurrence, const Walk& walk);

// The gradient of a weight, given its operand and its product's gradient for all rows. `grad` may be transposed.
void weight_grad(const Tensor& like, const Matrix& operand, const Matrix& grad_product, const Matrix& grad);

}  // namespace fusedops::recurrent

// The time loop, which is the same for every cell.
#pragma once

#include <fusedops/detail/cpu/threads.h>

#include "ops/recurrent/kernels.h"

namespace fusedops::recurrent {

// The part of a walk that one worker has in hand. Row `slot` of its workspace is sequence first + slot * stride.
struct Portion {
  int64_t first;
  int64_t stride;
  cpu::Range slots;
  cpu::Range units;
};

// Runs a task on the calling thread, in a workspace that is all in the accumulation type.
using TaskRunner = cpu::FunctionRef<void(const Task&, const Workspace&, const Portion&)>;

bool loop_pays(const Recurrence& recurrence);

void run_all_steps(const Recurrence& recurrence, TaskRunner run_task);

}  // namespace fusedops::recurrent

// The elementwise stages of a step, on the calling thread.
#pragma once

#include <fusedops/detail/cpu/threads.h>

#include "ops/gru/kernels.h"

namespace fusedops::gru {

// The part of a walk that one worker has in hand. Row `slot` of its workspace is sequence first + slot * stride.
struct Portion {
  int64_t first;
  int64_t stride;
  cpu::Range slots;
  cpu::Range units;
};

// The workspace's operand and product may have the recurrence's dtype or its accumulation type.
void stage_portion(const Recurrence& recurrence, const Walk& walk, Stage stage, int64_t step,
                   const Workspace& workspace, const Portion& portion);

}  // namespace fusedops::gru

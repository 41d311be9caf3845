// How the time loop is dealt out to threads.
//
// Sequences go to groups, which never wait for each other. Where that would leave too few rows to pay for reading the
// weights, a team of threads shares one group and splits its units.
#pragma once

#include "ops/recurrent/kernels.h"

namespace fusedops::recurrent {

struct WorkSplit {
  int64_t groups;  // in each direction
  int members;     // in each group's team
  int workers;
  int64_t panel_cols;
  DType packed_dtype;
};

WorkSplit split_work(const Recurrence& recurrence);

}  // namespace fusedops::recurrent

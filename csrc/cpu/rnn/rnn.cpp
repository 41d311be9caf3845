#include "cpu/recurrent/kernels.h"
#include "ops/rnn/cell.h"

template class fusedops::recurrent::KernelsOf<fusedops::rnn::Cell>;

#include "cuda/recurrent/kernels.cuh"
#include "ops/rnn/cell.h"

template class fusedops::recurrent::KernelsOf<fusedops::rnn::Cell>;

#include "cuda/recurrent/kernels.cuh"
#include "ops/gru/cell.h"

template class fusedops::recurrent::KernelsOf<fusedops::gru::Cell>;

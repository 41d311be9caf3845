#include "cuda/recurrent/kernels.cuh"
#include "ops/lstm/cell.h"

template class fusedops::recurrent::KernelsOf<fusedops::lstm::Cell>;

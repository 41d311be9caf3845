#include "cpu/recurrent/kernels.h"
#include "ops/gru/cell.h"

template class fusedops::recurrent::KernelsOf<fusedops::gru::Cell>;

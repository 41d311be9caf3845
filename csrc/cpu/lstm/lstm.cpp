#include "cpu/recurrent/kernels.h"
#include "ops/lstm/cell.h"

template class fusedops::recurrent::KernelsOf<fusedops::lstm::Cell>;

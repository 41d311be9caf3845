#pragma once

#include <fusedops/detail/host/tensors.h>

#include "ops/cross_entropy/head.h"

namespace fusedops::cross_entropy {

// Fills in the losses and the gradients, on the device of `like`. A row whose upstream is zero may get a loss of zero.
void run(const Tensor& like, const Head& head);

}  // namespace fusedops::cross_entropy

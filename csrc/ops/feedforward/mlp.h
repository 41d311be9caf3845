// The feed-forward's two products and what lies between them, on the device of `like`.
#pragma once

#include <fusedops/detail/host/tensors.h>

#include "ops/feedforward/kernels.h"

namespace fusedops::feedforward {

void run(const Tensor& like, const Mlp& mlp, const Matrix& y);
void run(const Tensor& like, const Mlp& mlp, const MlpGrads& grads);

}  // namespace fusedops::feedforward

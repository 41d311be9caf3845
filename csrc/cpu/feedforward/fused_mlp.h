// The two products on cpu::gemm, with bias, activation, dropout and the bias's gradient in their epilogues.
// No size may be 0.
#pragma once

#include "ops/feedforward/mlp_args.h"

namespace fusedops::feedforward {

void fused_mlp(const Mlp& mlp, const Matrix& y);

// `grads` must need the product's gradient.
void fused_mlp_grad(const Mlp& mlp, const MlpGrads& grads);

}  // namespace fusedops::feedforward

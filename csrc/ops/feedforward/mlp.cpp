#include "ops/feedforward/mlp.h"

#include <fusedops/detail/host/matmul.h>

namespace fusedops::feedforward {

void run(const Tensor& like, const Mlp& mlp, const Matrix& y) {
  if (try_fused(mlp, y)) {
    return;
  }
  const Tensor memory = allocate(like, {mlp.a.rows, mlp.w1.cols}, mlp.w1.dtype);
  const Matrix hidden = matrix_of(memory);
  const Matrix product = mlp.product ? mlp.product : hidden;
  matmul(like, mlp.a, mlp.w1, product, {false, mlp.bias1});
  if (!hidden.empty()) {
    activate({product, mlp.activation, mlp.dropout, hidden}, current_stream());
  }
  matmul(like, hidden, mlp.w2, y, {false, mlp.bias2});
}

void run(const Tensor& like, const Mlp& mlp, const MlpGrads& grads) {
  if (try_fused(mlp, grads)) {
    return;
  }
  const auto temporary = [&](bool needed) {
    return needed ? OptionalTensor(allocate(like, {mlp.product.rows, mlp.product.cols}, mlp.w1.dtype)) : std::nullopt;
  };
  const OptionalTensor hidden = temporary(bool(grads.grad_w2));
  const OptionalTensor grad_product = temporary(grads.need_grad_product());
  const ActivateArgs forward = {mlp.product, mlp.activation, mlp.dropout, matrix_of(hidden)};
  const Matrix grad = matrix_of(grad_product);
  if (grad) {
    matmul(like, grads.grad_y, mlp.w2.transposed(), grad);
    const ActivateGradArgs args = {forward, grad, grads.grad_bias};
    activate_grad(args, Buffer(like, workspace_bytes(args)).data(), current_stream());
  } else if (forward.hidden) {
    activate(forward, current_stream());
  }
  if (grads.grad_w2) {
    matmul(like, forward.hidden.transposed(), grads.grad_y, grads.grad_w2);
  }
  if (grads.grad_w1) {
    matmul(like, mlp.a.transposed(), grad, grads.grad_w1);
  }
  if (grads.grad_a) {
    matmul(like, grad, mlp.w1.transposed(), grads.grad_a, {grads.accumulate_a});
  }
}

}  // namespace fusedops::feedforward

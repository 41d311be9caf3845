// The feed-forward's row kernel as an op of its own: out = LN(residual + dropout(x + bias)), with every part optional.
// It is what stands before and after the all-reduces when the hidden width is sharded.
#include "ops/feedforward/host.h"
#include "ops/feedforward/ops.h"

namespace fusedops::feedforward {
namespace {

// Beside a float32 x, parameters may have a half type, as they do under autocast.
DType narrowest_dtype(const Tensor& x, std::initializer_list<OptionalTensor> parameters) {
  for (const OptionalTensor& parameter : parameters) {
    const ScalarType type = parameter ? parameter->scalar_type() : ScalarType::Undefined;
    if (x.scalar_type() == ScalarType::Float && (type == ScalarType::BFloat16 || type == ScalarType::Half)) {
      return dtype_of(*parameter);
    }
  }
  return dtype_of(x);
}

// Checks the arguments, and leaves the outputs absent.
AddNormArgs views_of(ADD_NORM_TENSORS, ADD_NORM_ATTRIBUTES) {
  const DType dtype = narrowest_dtype(x, {bias, ln_scale, ln_bias});
  return {matrix_of(x),
          checked_parameter("bias", bias, dtype),
          checked_dropout("dropout_rate", rate, scale, seed, 0),
          matrix_of(residual),
          checked_norm("ln", ln, ln_scale, ln_bias, epsilon, dtype),
          {},
          {}};
}

}  // namespace

Tensor add_norm_forward(ADD_NORM_TENSORS, ADD_NORM_ATTRIBUTES) {
  AddNormArgs args = views_of(x, bias, residual, ln_scale, ln_bias, seed, rate, scale, ln, epsilon);
  const Tensor out = allocate(x, x.sizes(), args.input.dtype);
  args.out = matrix_of(out);
  run(args);
  return out;
}

// The norm's input is recomputed, since its terms are kept anyway.
Grads<5> add_norm_backward(ADD_NORM_TENSORS, const Tensor& grad_out, ADD_NORM_ATTRIBUTES, Needs needs) {
  const AddNormArgs args = views_of(x, bias, residual, ln_scale, ln_bias, seed, rate, scale, ln, epsilon);
  OptionalTensor sum;
  if (ln) {
    const bool sum_is_x = !bias && !residual && rate == 0 && scale == 1;
    sum = sum_is_x ? x : add_norm_forward(x, bias, residual, {}, {}, seed, rate, scale, false, epsilon);
  }
  const bool empty = x.numel() == 0;
  const OptionalTensor grad_x = allocate_grad(needs[0], x);
  const OptionalTensor grad_bias = allocate_grad(needs[1], bias, empty);
  const OptionalTensor grad_residual = allocate_grad(needs[2], residual);
  const OptionalTensor grad_scale = allocate_grad(needs[3], ln_scale, empty);
  const OptionalTensor grad_shift = allocate_grad(needs[4], ln_bias, empty);
  run(x, AddNormGradArgs{matrix_of(grad_out),
                         args.norm,
                         matrix_of(sum),
                         {},
                         args.dropout,
                         matrix_of(grad_residual),
                         matrix_of(grad_x),
                         matrix_of(grad_bias),
                         matrix_of(grad_scale),
                         matrix_of(grad_shift)});
  return std::make_tuple(grad_x, grad_bias, grad_residual, grad_scale, grad_shift);
}

}  // namespace fusedops::feedforward

// The feed-forward's row kernel as an op of its own: out = LN(residual + dropout(x + bias)), with every part optional.
// It is what stands before and after the all-reduces when the hidden width is sharded.
#include <fusedops/detail/host/arguments.h>
#include <fusedops/detail/host/norm.h>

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
AddNormArgs views_of(const AddNormInputs& in, const AddNormOptions& options) {
  const DType dtype = narrowest_dtype(in.x, {in.bias, in.ln_scale, in.ln_bias});
  const Matrix x = matrix_of(in.x);
  return {x,
          checked_parameter("bias", in.bias, dtype),
          checked_dropouts(in.seed, {{"dropout_rate", options.rate, options.scale, x.rows, x.cols}})[0],
          matrix_of(in.residual),
          checked_norm("ln", options.ln, in.ln_scale, in.ln_bias, options.epsilon, dtype),
          {},
          {}};
}

}  // namespace

Tensor add_norm_forward(const AddNormInputs& in, const AddNormOptions& options) {
  AddNormArgs args = views_of(in, options);
  const Tensor out = allocate(in.x, in.x.sizes(), args.input.dtype);
  args.out = matrix_of(out);
  run(args);
  return out;
}

// The norm's input is recomputed, since its terms are kept anyway.
Grads<5> add_norm_backward(const AddNormInputs& in, const Tensor& grad_out, const AddNormOptions& options,
                           Needs needs) {
  const AddNormArgs args = views_of(in, options);
  OptionalTensor sum;
  if (options.ln) {
    const bool sum_is_x = !in.bias && !in.residual && options.rate == 0 && options.scale == 1;
    sum = sum_is_x ? in.x
                   : add_norm_forward({in.x, in.bias, in.residual, {}, {}, in.seed},
                                      {options.rate, options.scale, false, options.epsilon});
  }
  const bool empty = in.x.numel() == 0;
  const OptionalTensor grad_x = allocate_grad(needs[0], in.x);
  const OptionalTensor grad_bias = allocate_grad(needs[1], in.bias, empty);
  const OptionalTensor grad_residual = allocate_grad(needs[2], in.residual);
  const OptionalTensor grad_scale = allocate_grad(needs[3], in.ln_scale, empty);
  const OptionalTensor grad_shift = allocate_grad(needs[4], in.ln_bias, empty);
  run(in.x, AddNormGradArgs{matrix_of(grad_out),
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

// The functions behind declarations.cpp.
#pragma once

#include <array>

#include "ops/feedforward/host.h"

namespace fusedops::feedforward {

// A tuple of Count gradients.
template <size_t Count>
using Grads = decltype(std::tuple_cat(std::array<OptionalTensor, Count>{}));

// The arguments of an op and of its grad op, in their declared order.
#define FEEDFORWARD_TENSORS                                                                                      \
  const Tensor &x, const Tensor &w1, const Tensor &w2, const OptionalTensor &bias1, const OptionalTensor &bias2, \
      const OptionalTensor &ln1_scale, const OptionalTensor &ln1_bias, const OptionalTensor &ln2_scale,          \
      const OptionalTensor &ln2_bias, const OptionalTensor &seed
#define FEEDFORWARD_ATTRIBUTES                                                                                 \
  const std::string &activation, double rate1, double scale1, double rate2, double scale2, bool ln1, bool ln2, \
      double ln1_epsilon, double ln2_epsilon, bool add_residual

std::tuple<Tensor, OptionalTensor, OptionalTensor> forward(FEEDFORWARD_TENSORS, FEEDFORWARD_ATTRIBUTES, Needs needs);
Grads<9> backward(FEEDFORWARD_TENSORS, const OptionalTensor& product, const OptionalTensor& sum, const Tensor& grad_out,
                  FEEDFORWARD_ATTRIBUTES, Needs needs);

#define ADD_NORM_TENSORS                                                                                       \
  const Tensor &x, const OptionalTensor &bias, const OptionalTensor &residual, const OptionalTensor &ln_scale, \
      const OptionalTensor &ln_bias, const OptionalTensor &seed
#define ADD_NORM_ATTRIBUTES double rate, double scale, bool ln, double epsilon

Tensor add_norm_forward(ADD_NORM_TENSORS, ADD_NORM_ATTRIBUTES);
Grads<5> add_norm_backward(ADD_NORM_TENSORS, const Tensor& grad_out, ADD_NORM_ATTRIBUTES, Needs needs);

}  // namespace fusedops::feedforward

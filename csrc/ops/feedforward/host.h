// Host code that the two ops of this library share: checks, and calls of the row kernels.
#pragma once

#include <fusedops/detail/support.h>

#include <fusedops/detail/host/tensors.h>

#include "ops/feedforward/kernels.h"
#include "ops/feedforward/mlp_args.h"

namespace fusedops::feedforward {

using OptionalTensor = std::optional<Tensor>;

// The dtype of a tensor that may be `dtype`, or float32 beside a half type.
DType checked_dtype(const char* name, const Tensor& tensor, DType dtype);

// A view of an optional parameter, under the same rule.
Matrix checked_parameter(const char* name, const OptionalTensor& tensor, DType dtype);

// `name` is "ln1", say. Its parameters must be absent unless it is enabled.
LayerNorm checked_norm(const std::string& name, bool enabled, const OptionalTensor& scale, const OptionalTensor& shift,
                       double epsilon, DType dtype);

// Uses entry `index` of `seed`, which a positive rate needs.
Dropout checked_dropout(const char* rate_name, double rate, double scale, const OptionalTensor& seed, int index);

// Room for the gradient of `input`, or nothing if it is not needed. A transposed matrix gets a transposed gradient,
// which autograd can then store without a copy. The gradient of a parameter over no rows is zero.
OptionalTensor allocate_grad(bool needed, const OptionalTensor& input, bool zeroed = false);

// These run on the device of `like`, and take sizes of 0.
void run(const AddNormArgs& args);
void run(const Tensor& like, const AddNormGradArgs& args);
void run(const Tensor& like, const Mlp& mlp, const Matrix& y);
void run(const Tensor& like, const Mlp& mlp, const MlpGrads& grads);

}  // namespace fusedops::feedforward

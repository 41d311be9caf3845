// Checks of the arguments that several operators take, which a declaration cannot express.
#pragma once

#include <string>
#include <vector>

#include <fusedops/detail/host/tensors.h>
#include <fusedops/detail/shared/activation.h>
#include <fusedops/detail/shared/norm.h>

namespace fusedops {

// One of the four that the feed-forwards take.
FUSEDOPS_PART(host) Activation checked_activation(const std::string& name);

// The dtype of a tensor that may be `dtype`, or float32 beside a half type.
FUSEDOPS_PART(host)
DType checked_dtype(const char* name, const Tensor& tensor, DType dtype);

// A view of an optional parameter, under the same rule.
FUSEDOPS_PART(host)
Matrix checked_parameter(const char* name, const OptionalTensor& tensor, DType dtype);

// `name` is "ln1", say. Its parameters must be absent unless it is enabled.
FUSEDOPS_PART(host)
LayerNorm checked_norm(const std::string& name, bool enabled, const OptionalTensor& scale, const OptionalTensor& shift,
                       double epsilon, DType dtype);

// What keeps the mean as it was.
inline double upscale(double rate) { return rate < 1 ? 1 / (1 - rate) : 0; }

// One of an op's dropouts, over a [rows, cols] matrix.
struct DropoutOptions {
  const char* rate_name;
  double rate;
  double scale;
  int64_t rows;
  int64_t cols;
};

// A positive rate needs `seed`. That is int64, with a seed for each dropout and no axis for a single one. Or it is
// uint8, and holds the masks of those with a positive rate one after the other, each padded to a whole byte.
FUSEDOPS_PART(host)
std::vector<Dropout> checked_dropouts(const OptionalTensor& seed, std::initializer_list<DropoutOptions> all);

// Room for the gradient of `input`, or nothing if it is not needed. A transposed matrix gets a transposed gradient,
// which autograd can then store without a copy. The gradient of a parameter over no rows is zero.
FUSEDOPS_PART(host)
OptionalTensor allocate_grad(bool needed, const OptionalTensor& input, bool zeroed = false);

}  // namespace fusedops

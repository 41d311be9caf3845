// The functions behind declarations.cpp.
#pragma once

#include <array>

#include <fusedops/detail/host/tensors.h>

namespace fusedops::feedforward {

// A tuple of Count gradients.
template <size_t Count>
using Grads = decltype(std::tuple_cat(std::array<OptionalTensor, Count>{}));

// The fields of these structs stand in their declared order.
struct Inputs {
  static constexpr int kFields = 10;

  const Tensor& x;
  const Tensor& w1;
  const Tensor& w2;
  const OptionalTensor& bias1;
  const OptionalTensor& bias2;
  const OptionalTensor& ln1_scale;
  const OptionalTensor& ln1_bias;
  const OptionalTensor& ln2_scale;
  const OptionalTensor& ln2_bias;
  const OptionalTensor& seed;
};

struct Options {
  static constexpr int kFields = 10;

  const std::string& activation;
  double rate1;
  double scale1;
  double rate2;
  double scale2;
  bool ln1;
  bool ln2;
  double ln1_epsilon;
  double ln2_epsilon;
  bool add_residual;
};

std::tuple<Tensor, OptionalTensor, OptionalTensor> forward(const Inputs& in, const Options& options, Needs needs);
Grads<9> backward(const Inputs& in, const OptionalTensor& product, const OptionalTensor& sum, const Tensor& grad_out,
                  const Options& options, Needs needs);

struct AddNormInputs {
  static constexpr int kFields = 6;

  const Tensor& x;
  const OptionalTensor& bias;
  const OptionalTensor& residual;
  const OptionalTensor& ln_scale;
  const OptionalTensor& ln_bias;
  const OptionalTensor& seed;
};

struct AddNormOptions {
  static constexpr int kFields = 4;

  double rate;
  double scale;
  bool ln;
  double epsilon;
};

Tensor add_norm_forward(const AddNormInputs& in, const AddNormOptions& options);
Grads<5> add_norm_backward(const AddNormInputs& in, const Tensor& grad_out, const AddNormOptions& options, Needs needs);

}  // namespace fusedops::feedforward

// The host functions of the two operators. declarations.cpp has their arguments' shapes, which are already checked.
#pragma once

#include <fusedops/detail/host/tensors.h>

#include <optional>
#include <string>
#include <tuple>

namespace fusedops::gru {

std::tuple<Tensor, Tensor> gru_forward(const Tensor& input, const Tensor& lengths, const Tensor& weight,
                                       const OptionalTensor& bias, const OptionalTensor& h0,
                                       const std::string& activation, const std::string& gate_activation,
                                       bool is_reverse, bool origin_mode, Needs needs);

std::tuple<Tensor, Tensor, OptionalTensor, OptionalTensor> gru_backward(const Tensor& lengths, const Tensor& weight,
                                                                        const Tensor& gates, const Tensor& grad_out,
                                                                        const std::string& activation,
                                                                        const std::string& gate_activation,
                                                                        bool is_reverse, bool origin_mode, Needs needs);

std::tuple<Tensor, Tensor, Tensor> layer_forward(const Tensor& input, const Tensor& hx, const Tensor& weight_ih,
                                                 const Tensor& weight_hh, const OptionalTensor& bias_ih,
                                                 const OptionalTensor& bias_hh, const OptionalTensor& weight_ih_reverse,
                                                 const OptionalTensor& weight_hh_reverse,
                                                 const OptionalTensor& bias_ih_reverse,
                                                 const OptionalTensor& bias_hh_reverse,
                                                 const OptionalTensor& batch_sizes, bool reset_after, Needs needs);

using LayerGradients = std::tuple<Tensor, Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor, OptionalTensor,
                                  OptionalTensor, OptionalTensor, OptionalTensor>;

LayerGradients layer_backward(const Tensor& input, const Tensor& weight_ih, const Tensor& weight_hh,
                              const OptionalTensor& weight_ih_reverse, const OptionalTensor& weight_hh_reverse,
                              const OptionalTensor& batch_sizes, const Tensor& gates, const Tensor& grad_out,
                              const Tensor& grad_h_n, bool reset_after, Needs needs);

}  // namespace fusedops::gru

// The host side of gate_attention, for both devices. gate_attention.cpp has the arguments' shapes.
#pragma once

#include <fusedops/detail/host/tensors.h>

namespace fusedops::gate_attention {

using Tensors = std::vector<Tensor>;

// out, then what the backward reads: q, k, v, gate, attended, softmax
using ForwardResults = std::tuple<Tensor, Tensor, Tensor, Tensor, OptionalTensor, Tensor, Tensor>;

// A gradient for each input, in their order.
using BackwardResults =
    std::tuple<Tensor, OptionalTensor, Tensor, Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor, OptionalTensor,
               OptionalTensor, OptionalTensor, OptionalTensor, Tensors, Tensors>;

ForwardResults run_forward(const Tensor& query, const OptionalTensor& key, const Tensor& query_weight,
                           const Tensor& key_weight, const Tensor& value_weight, const Tensor& out_weight,
                           const OptionalTensor& gate_weight, const OptionalTensor& query_bias,
                           const OptionalTensor& key_bias, const OptionalTensor& value_bias,
                           const OptionalTensor& gate_bias, const OptionalTensor& out_bias, const Tensors& score_masks,
                           const Tensors& score_biases, int64_t num_heads, Needs needs);

BackwardResults run_backward(const Tensor& query, const OptionalTensor& key, const Tensor& query_weight,
                             const Tensor& key_weight, const Tensor& value_weight, const Tensor& out_weight,
                             const OptionalTensor& gate_weight, const Tensors& score_masks, const Tensors& score_biases,
                             const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& gate,
                             const Tensor& attended, const Tensor& softmax, const Tensor& grad_out, int64_t num_heads,
                             Needs needs);

}  // namespace fusedops::gate_attention

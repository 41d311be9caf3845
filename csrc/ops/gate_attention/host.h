// The host side of gate_attention, for both devices. gate_attention.cpp has the arguments' shapes.
#pragma once

#include <fusedops/detail/support.h>

namespace fusedops::gate_attention {

using MaybeTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;

// out, then what the backward reads: q, k, v, gate, attended, softmax
using ForwardResults = std::tuple<Tensor, Tensor, Tensor, Tensor, MaybeTensor, Tensor, Tensor>;

// A gradient for each input, in their order.
using BackwardResults = std::tuple<Tensor, MaybeTensor, Tensor, Tensor, Tensor, Tensor, MaybeTensor, MaybeTensor,
                                   MaybeTensor, MaybeTensor, MaybeTensor, MaybeTensor, Tensors, Tensors>;

ForwardResults run_forward(const Tensor& query, const MaybeTensor& key, const Tensor& query_weight,
                           const Tensor& key_weight, const Tensor& value_weight, const Tensor& out_weight,
                           const MaybeTensor& gate_weight, const MaybeTensor& query_bias, const MaybeTensor& key_bias,
                           const MaybeTensor& value_bias, const MaybeTensor& gate_bias, const MaybeTensor& out_bias,
                           const Tensors& score_masks, const Tensors& score_biases, int64_t num_heads, Needs needs);

BackwardResults run_backward(const Tensor& query, const MaybeTensor& key, const Tensor& query_weight,
                             const Tensor& key_weight, const Tensor& value_weight, const Tensor& out_weight,
                             const MaybeTensor& gate_weight, const Tensors& score_masks, const Tensors& score_biases,
                             const Tensor& q, const Tensor& k, const Tensor& v, const MaybeTensor& gate,
                             const Tensor& attended, const Tensor& softmax, const Tensor& grad_out, int64_t num_heads,
                             Needs needs);

}  // namespace fusedops::gate_attention

// Gated attention with its projections, on weights in nn.Linear's layout. D is H * C, and S the number of keys: K, or R
// where `key` is absent and the queries attend to themselves.
//
// score_masks and score_biases mean the same. A list gets gradients as a whole, so tensors that need none go apart.
#include <fusedops/extension.h>

#include "ops/gate_attention/host.h"

namespace fusedops::gate_attention {

FUSEDOPS_OP(gate_attention)
    .Inputs({"query: [..., R, Q]", Optional("key: [..., K, E]"), "query_weight: [D, Q]", "key_weight: [D, E]",
             "value_weight: [D, E]", "out_weight: [O, D]", Optional("gate_weight: [D, Q]"), Optional("query_bias: [D]"),
             Optional("key_bias: [D]"), Optional("value_bias: [D]"), Optional("gate_bias: [D]"),
             Optional("out_bias: [O]"), Vec("score_masks: any"), Vec("score_biases: any")})
    .Outputs({"out: [..., R, O]", Saved("q: [..., R, D]"), Saved("k: [..., S, D]"), Saved("v: [..., S, D]"),
              Optional(Saved("gate: [..., R, D]")), Saved("attended: [..., R, D]"),
              Saved("softmax: acc[..., num_heads, R, 2]")})
    .Attrs({"num_heads: int64_t"})
    .Strided({"query_weight", "key_weight", "value_weight", "out_weight", "gate_weight", "score_masks", "score_biases"})
    .Batched()
    .Autocast("lower")
    .FUSEDOPS_DEVICE<run_forward>();

FUSEDOPS_GRAD_OP(gate_attention)
    .Inputs({"query", "key", "query_weight", "key_weight", "value_weight", "out_weight", "gate_weight", "score_masks",
             "score_biases", "q", "k", "v", "gate", "attended", "softmax", Grad("out")})
    .Outputs({Grad("query"), Grad("key"), Grad("query_weight"), Grad("key_weight"), Grad("value_weight"),
              Grad("out_weight"), Grad("gate_weight"), Grad("query_bias"), Grad("key_bias"), Grad("value_bias"),
              Grad("gate_bias"), Grad("out_bias"), Grad("score_masks"), Grad("score_biases")})
    .Attrs({"num_heads: int64_t"})
    .FUSEDOPS_DEVICE<run_backward>();

}  // namespace fusedops::gate_attention

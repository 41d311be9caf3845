// The feed-forward library's ops. feedforward.cpp and dropout_add_norm.cpp give their formulas.
#include <fusedops/detail/host/structs.h>
#include <fusedops/extension.h>

#include "ops/feedforward/ops.h"

namespace fusedops::feedforward {

#define FEEDFORWARD_ATTRIBUTE_SLOTS                                                                            \
  "activation: std::string = \"relu\"", "dropout1_rate: double = 0.0", "dropout1_scale: double = 1.0",         \
      "dropout2_rate: double = 0.0", "dropout2_scale: double = 1.0", "ln1: bool = false", "ln2: bool = false", \
      "ln1_epsilon: double = 1e-5", "ln2_epsilon: double = 1e-5", "add_residual: bool = true"

FUSEDOPS_OP(feedforward)
    .Inputs({"x: any[..., D]", "linear1_weight: [D, F]", "linear2_weight: [F, D]", Optional("linear1_bias: [F]"),
             Optional("linear2_bias: [D]"), Optional("ln1_scale: any[D]"), Optional("ln1_bias: any[D]"),
             Optional("ln2_scale: any[D]"), Optional("ln2_bias: any[D]"), Optional("seed: any")})
    .Outputs({"out: any[..., D]", Optional(Saved("product: [..., F]")), Optional(Saved("sum: any[..., D]"))})
    .Attrs({FEEDFORWARD_ATTRIBUTE_SLOTS})
    .Strided({"linear1_weight", "linear2_weight"})
    .Batched({"seed"})
    .Autocast("lower")
    .FUSEDOPS_DEVICE<with_structs<forward>>();

FUSEDOPS_GRAD_OP(feedforward)
    .Inputs({"x", "linear1_weight", "linear2_weight", "linear1_bias", "linear2_bias", "ln1_scale", "ln1_bias",
             "ln2_scale", "ln2_bias", "seed", "product", "sum", Grad("out")})
    .Outputs({Optional(Grad("x")), Optional(Grad("linear1_weight")), Optional(Grad("linear2_weight")),
              Grad("linear1_bias"), Grad("linear2_bias"), Grad("ln1_scale"), Grad("ln1_bias"), Grad("ln2_scale"),
              Grad("ln2_bias")})
    .Attrs({FEEDFORWARD_ATTRIBUTE_SLOTS})
    .FUSEDOPS_DEVICE<with_structs<backward>>();

#define ADD_NORM_ATTRIBUTE_SLOTS \
  "dropout_rate: double = 0.0", "dropout_scale: double = 1.0", "ln: bool = false", "ln_epsilon: double = 1e-5"

FUSEDOPS_OP(dropout_add_norm)
    .Inputs({"x: [..., D]", Optional("bias: any[D]"), Optional("residual: [..., D]"), Optional("ln_scale: any[D]"),
             Optional("ln_bias: any[D]"), Optional("seed: any")})
    .Outputs({"out: [..., D]"})
    .Attrs({ADD_NORM_ATTRIBUTE_SLOTS})
    .Batched({"seed"})
    .FUSEDOPS_DEVICE<with_structs<add_norm_forward>>();

FUSEDOPS_GRAD_OP(dropout_add_norm)
    .Inputs({"x", "bias", "residual", "ln_scale", "ln_bias", "seed", Grad("out")})
    .Outputs({Optional(Grad("x")), Grad("bias"), Grad("residual"), Grad("ln_scale"), Grad("ln_bias")})
    .Attrs({ADD_NORM_ATTRIBUTE_SLOTS})
    .FUSEDOPS_DEVICE<with_structs<add_norm_backward>>();

}  // namespace fusedops::feedforward

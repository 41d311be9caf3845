// T rows, N sequences, S steps, Z directions; the input is I wide, and the state D.
#include <fusedops/extension.h>

#include "ops/gru/operators.h"

namespace fusedops::gru {

FUSEDOPS_OP(gru)
    .Inputs({"input: [T, 3*D]", Host("lengths: int64[N]"), "weight: [D, 3*D]", Optional("bias: [1, 3*D]"),
             Optional("h0: [N, D]")})
    .Outputs({"out: [T, D]", Saved("gates: [T, 5*D]")})
    .Attrs({"activation: std::string = \"tanh\"", "gate_activation: std::string = \"sigmoid\"",
            "is_reverse: bool = false", "origin_mode: bool = false"})
    .Autocast("lower")
    .FUSEDOPS_DEVICE<gru_forward>();

FUSEDOPS_GRAD_OP(gru)
    .Inputs({"lengths", "weight", "gates", Grad("out")})
    .Outputs({Grad("input"), Grad("weight"), Grad("bias"), Grad("h0")})
    .Attrs({"activation: std::string", "gate_activation: std::string", "is_reverse: bool", "origin_mode: bool"})
    .FUSEDOPS_DEVICE<gru_backward>();

FUSEDOPS_OP(gru_layer)
    .Inputs({"input: [..., I]", "hx: [Z, N, D]", "weight_ih: [3*D, I]", "weight_hh: [3*D, D]",
             Optional("bias_ih: [3*D]"), Optional("bias_hh: [3*D]"), Optional("weight_ih_reverse: [3*D, I]"),
             Optional("weight_hh_reverse: [3*D, D]"), Optional("bias_ih_reverse: [3*D]"),
             Optional("bias_hh_reverse: [3*D]"), Optional(Host("batch_sizes: int64[S]"))})
    .Outputs({"out: [..., Z*D]", "h_n: [Z, N, D]", Saved("gates: [..., 5*Z*D]")})
    .Attrs({"reset_after: bool = true"})
    .Strided({"weight_ih", "weight_hh", "weight_ih_reverse", "weight_hh_reverse"})
    .Autocast("lower")
    .FUSEDOPS_DEVICE<layer_forward>();

FUSEDOPS_GRAD_OP(gru_layer)
    .Inputs({"input", "weight_ih", "weight_hh", "weight_ih_reverse", "weight_hh_reverse", "batch_sizes", "gates",
             Grad("out"), Grad("h_n")})
    .Outputs({Grad("input"), Grad("hx"), Grad("weight_ih"), Grad("weight_hh"), Grad("bias_ih"), Grad("bias_hh"),
              Grad("weight_ih_reverse"), Grad("weight_hh_reverse"), Grad("bias_ih_reverse"), Grad("bias_hh_reverse")})
    .Attrs({"reset_after: bool"})
    .FUSEDOPS_DEVICE<layer_backward>();

}  // namespace fusedops::gru

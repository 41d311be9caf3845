import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import fusedops
from tests.contract.case import Case, Mistake
from tests.ops.feedforward.cases import ACTIVATIONS


def reference(
    x,
    gate_weight,
    up_weight,
    down_weight,
    gate_bias=None,
    up_bias=None,
    down_bias=None,
    activation="silu",
    dropout_rate=0.0,
    training=True,
):
    hidden = ACTIVATIONS[activation](F.linear(x, gate_weight.T, gate_bias)) * F.linear(x, up_weight.T, up_bias)
    return F.linear(F.dropout(hidden, dropout_rate, training), down_weight.T, down_bias)


def make(batch=2, length=3, width=8, hidden=None, out_width=None, biases=True, linear_layout=False, **options):
    hidden = width + width // 2 if hidden is None else hidden
    out_width = width if out_width is None else out_width

    def randn(*size):
        return torch.randn(size, dtype=torch.float64)

    def weight(inputs, outputs):
        return (randn(outputs, inputs).T if linear_layout else randn(inputs, outputs)) / max(inputs, 1) ** 0.5

    arguments = {"x": randn(batch, length, width), "gate_weight": weight(width, hidden)}
    arguments |= {"up_weight": weight(width, hidden), "down_weight": weight(hidden, out_width)}
    if biases:
        arguments |= {"gate_bias": randn(hidden), "up_bias": randn(hidden), "down_bias": randn(out_width)}
    return arguments | {"activation": "silu"} | options


# Rows cross the tile and both few-row limits; widths cross a vector, a panel, and the depth of a block.
SIZES = st.fixed_dictionaries(
    {
        "batch": st.sampled_from([1, 2]),
        "length": st.sampled_from([1, 3, 7, 13, 33, 50]),
        "width": st.sampled_from([5, 16, 17, 65, 130]),
        "hidden": st.sampled_from([1, 7, 16, 63, 65, 300, 790]),
        "out_width": st.sampled_from([None, 3, 40]),
        "biases": st.booleans(),
        "linear_layout": st.booleans(),
        "activation": st.sampled_from(list(ACTIVATIONS)),
    }
)

CASE = Case(
    name="gated_feedforward",
    function=fusedops.fused_gated_feedforward,
    reference=reference,
    make=make,
    variants={
        "swiglu": {"biases": False, "linear_layout": True},
        "geglu": {"activation": "gelu_tanh", "out_width": 5},
        "reglu": {"activation": "relu"},
    },
    sizes=SIZES,
    data="x",
    weights=("gate_weight", "up_weight", "down_weight"),
    mistakes=[
        Mistake(lambda a: {"x": a["x"][..., :-1]}, r"gated_feedforward: `gate_weight`.*D = 7.*got \[8, 12\]"),
        Mistake(lambda a: {"up_weight": a["up_weight"][:, 1:]}, r"gated_feedforward: `up_weight`.*12.*got \[8, 11\]"),
        Mistake(lambda a: {"down_bias": a["up_bias"]}, r"gated_feedforward: `down_bias`.*E = 8.*got \[12\]"),
        Mistake(lambda a: {"activation": "elu"}, r"gated_feedforward: `activation` must be one of .*got 'elu'"),
        Mistake(lambda a: {"dropout_rate": 1.5}, r"gated_feedforward: `dropout_rate` must be between 0 and 1"),
    ],
    dropout={"dropout_rate": 0.3},
    has_kink=lambda arguments: arguments["activation"] == "relu",
)
CASES = [CASE]

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import fusedops
from tests.contract.case import Case, Mistake

ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "gelu_tanh": lambda v: F.gelu(v, approximate="tanh"), "silu": F.silu}


def reference(
    x,
    linear1_weight,
    linear2_weight,
    linear1_bias=None,
    linear2_bias=None,
    ln1_scale=None,
    ln1_bias=None,
    ln2_scale=None,
    ln2_bias=None,
    dropout1_rate=0.0,
    dropout2_rate=0.0,
    activation="relu",
    pre_layer_norm=False,
    training=True,
    layer_norm=True,
    add_residual=True,
):
    a = F.layer_norm(x, x.shape[-1:], ln1_scale, ln1_bias) if layer_norm and pre_layer_norm else x
    hidden = F.dropout(ACTIVATIONS[activation](F.linear(a, linear1_weight.T, linear1_bias)), dropout1_rate, training)
    y = F.dropout(F.linear(hidden, linear2_weight.T, linear2_bias), dropout2_rate, training)
    z = x + y if add_residual else y
    return F.layer_norm(z, z.shape[-1:], ln2_scale, ln2_bias) if layer_norm and not pre_layer_norm else z


def make(batch=2, length=3, width=8, hidden=None, biases=True, linear_layout=False, activation="gelu", **options):
    hidden = width + width // 2 if hidden is None else hidden

    def randn(*size):
        return torch.randn(size, dtype=torch.float64)

    def weight(inputs, outputs):
        return (randn(outputs, inputs).T if linear_layout else randn(inputs, outputs)) / max(inputs, 1) ** 0.5

    arguments = {
        "x": randn(batch, length, width),
        "linear1_weight": weight(width, hidden),
        "linear2_weight": weight(hidden, width),
    }
    if biases:
        arguments |= {"linear1_bias": randn(hidden), "linear2_bias": randn(width)}
    if biases and options.get("layer_norm", True):
        norm = "ln1" if options.get("pre_layer_norm") else "ln2"
        arguments |= {f"{norm}_scale": 1 + randn(width) / 4, f"{norm}_bias": randn(width)}
    return arguments | {"dropout1_rate": 0.0, "dropout2_rate": 0.0, "activation": activation} | options


OPTIONS = {
    "biases": st.booleans(),
    "linear_layout": st.booleans(),
    "activation": st.sampled_from(list(ACTIVATIONS)),
    "pre_layer_norm": st.booleans(),
    "layer_norm": st.booleans(),
    "add_residual": st.booleans(),
}
# Rows cross the tile and both few-row limits; widths cross a vector, a panel, and the depth of a block.
SIZES = st.fixed_dictionaries(
    {
        "batch": st.sampled_from([1, 2]),
        "length": st.sampled_from([1, 3, 6, 7, 13, 25, 33, 50]),
        "width": st.sampled_from([5, 8, 15, 16, 17, 33, 64, 65, 130]),
        "hidden": st.sampled_from([1, 7, 16, 63, 64, 65, 200, 400, 790]),
        **OPTIONS,
    }
)

CASES = [
    Case(
        name="feedforward",
        function=fusedops.fused_feedforward,
        reference=reference,
        make=make,
        variants={
            "post": {},
            "pre": {"pre_layer_norm": True, "activation": "silu", "linear_layout": True},
            "bare": {"layer_norm": False, "add_residual": False, "biases": False, "activation": "gelu_tanh"},
            "relu": {"activation": "relu"},
        },
        sizes=SIZES,
        data="x",
        weights=("linear1_weight", "linear2_weight"),
        mistakes=[
            Mistake(lambda a: {"x": a["x"][..., :-1]}, r"feedforward: `linear1_weight`.*D = 7.*got \[8, 12\]"),
            Mistake(lambda a: {"x": a["x"].sum()}, r"feedforward: `x`.*\[\.\.\., D\].*got \[\]"),
            Mistake(
                lambda a: {"linear2_weight": a["linear2_weight"].T},
                r"feedforward: `linear2_weight`.*F = 12.*got \[8, 12\]",
            ),
            Mistake(
                lambda a: {"linear1_bias": a["linear1_bias"][:-1]}, r"feedforward: `linear1_bias`.*F = 12.*got \[11\]"
            ),
            Mistake(lambda a: {"ln2_scale": a["ln2_scale"][None]}, r"feedforward: `ln2_scale`.*\[D\].*got \[1, 8\]"),
            Mistake(
                lambda a: {"ln2_bias": a["ln2_bias"].half()},
                r"feedforward: .*`ln2_bias` must be float\d\d, got float16",
            ),
            Mistake(
                lambda a: {"linear1_weight": a["linear1_weight"].half()},
                r"feedforward: `linear1_weight`.*like `x`, got torch.float16",
            ),
            Mistake(lambda a: {"activation": "elu"}, r"feedforward: `activation` must be one of .*relu.*got 'elu'"),
            Mistake(lambda a: {"mode": "scale"}, r"feedforward: `mode` must be 'upscale_in_train' or .*got 'scale'"),
            Mistake(lambda a: {"ln2_epsilon": -1.0}, r"feedforward: .*`ln2_epsilon` must not be negative, got -1"),
        ],
        golden="feedforward",
        dropout={"dropout1_rate": 0.3, "dropout2_rate": 0.2},
        has_kink=lambda arguments: arguments["activation"] == "relu",
    )
]

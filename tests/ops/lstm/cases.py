"""The layer under fusedops.nn.LSTM."""

import torch
from hypothesis import strategies as st
from torch.nn.functional import linear

from fusedops.ops.lstm import lstm_layer
from tests.contract.case import Case, Mistake
from tests.ops.recurrent import layers


def fused(input, hx, cx, batch_sizes, **weights):
    ordered = layers.in_order(weights, (*layers.KINDS, "weight_hr"))
    return layers.as_one_tensor(*lstm_layer(input, hx, cx, ordered, batch_sizes))


def plain(input, hx, cx, batch_sizes, **weights):
    def cell(own, x, h, c):
        i, f, g, o = (x + linear(h, own["weight_hh"], own["bias_hh"])).tensor_split(4, dim=1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        return h if own["weight_hr"] is None else linear(h, own["weight_hr"]), c

    return layers.plain_layer(cell, input, [hx, cx], batch_sizes, weights)


def make(width=8, projects=False, **options):
    arguments = layers.make_layer(4, width=width, projection=(2 * width + 2) // 3 if projects else None, **options)
    return arguments | {"cx": torch.randn(*arguments["hx"].shape[:2], width, dtype=torch.float64)}


def projected_to(arguments, rows):
    zeros = arguments["hx"].new_zeros
    return {"hx": zeros(1, 2, rows), "weight_hh": zeros(32, rows), "weight_hr": zeros(rows, 8)}


LSTM = Case(
    name="lstm_layer",
    function=fused,
    reference=plain,
    make=make,
    variants={"dense": {}, "packed_projected": {"directions": 2, "packed": True, "projects": True}},
    sizes=st.fixed_dictionaries(layers.LAYER_SIZES | {"projects": st.booleans()}),
    data="input",
    weights=("weight_ih", "weight_hh"),
    mistakes=[
        Mistake(lambda a: {"cx": a["cx"][:, :1]}, r"lstm_layer: .*`cx` must have shape \[Z, N, D\].*got \[1, 1, 8\]"),
        Mistake(
            lambda a: projected_to(a, 3) | {"weight_hr": None},
            r"lstm_layer: .*without `weight_hr`, `hx` must be as wide as `cx`, 8, got 3",
        ),
        Mistake(lambda a: projected_to(a, 9), r"lstm_layer: .*`weight_hr` must have from 1 to 8 rows.*got 9"),
        Mistake(lambda a: projected_to(a, 0), r"lstm_layer: .*`weight_hr` must have from 1 to 8 rows.*got 0"),
        Mistake(lambda a: {"weight_hr_reverse": a["weight_hh"][:8]}, r"lstm_layer: .*`weight_hr_reverse` must be"),
    ],
)
CASES = [LSTM]

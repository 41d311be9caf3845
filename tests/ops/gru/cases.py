"""Paddle's operator, and the layer under fusedops.nn.GRU."""

import torch
from hypothesis import strategies as st
from torch.nn.functional import linear
from torch.nn.utils.rnn import pad_sequence

import fusedops
from fusedops.ops.gru import gru_layer
from tests.contract.case import Case, Mistake
from tests.ops.recurrent import layers

ACTIVATIONS = {"sigmoid": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu, "identity": lambda x: x}


def plain_gru(input, lengths, weight, bias=None, h0=None, **options):
    activation = ACTIVATIONS[options.get("activation", "tanh")]
    gate_activation = ACTIVATIONS[options.get("gate_activation", "sigmoid")]
    d = weight.shape[0]
    if input.shape[0] == 0:
        return input[:, :d]
    w_u, w_r = weight.flatten()[: 2 * d * d].view(d, 2 * d).tensor_split(2, dim=1)
    w_c = weight.flatten()[2 * d * d :].view(d, d)

    def cell(x, h):
        x_u, x_r, x_c = (x if bias is None else x + bias).tensor_split(3, dim=1)
        u, r = gate_activation(x_u + h @ w_u), gate_activation(x_r + h @ w_r)
        c = activation(x_c + (r * h) @ w_c)
        return [u * h + (1 - u) * c if options.get("origin_mode") else (1 - u) * h + u * c]

    padded = pad_sequence(input.split(lengths.tolist()))
    present = (torch.arange(len(padded))[:, None] < lengths).to(input.device)
    h = input.new_zeros(len(lengths), d) if h0 is None else h0
    out, _ = layers.masked_scan(cell, padded, present, [h], options.get("is_reverse"))
    return out.transpose(0, 1)[present.T]


def make_gru(batch=2, length=3, width=8, with_bias=True, with_h0=True, **options):
    def randn(*size):
        return torch.randn(size, dtype=torch.float64)

    return {
        "input": randn(batch * length, 3 * width),
        "lengths": layers.ragged_lengths(batch, length),
        "weight": randn(width, 3 * width) / max(width, 1) ** 0.5,
        "bias": randn(1, 3 * width) / 2 if with_bias else None,
        "h0": randn(batch, width) / 2 if with_h0 else None,
        **options,
    }


def fused_layer(input, hx, batch_sizes, reset_after, **weights):
    return layers.as_one_tensor(*gru_layer(input, hx, layers.in_order(weights), batch_sizes, reset_after))


def plain_layer(input, hx, batch_sizes, reset_after, **weights):
    def cell(own, x, h):
        def recurrent(h):
            return linear(h, own["weight_hh"], own["bias_hh"]).tensor_split(3, dim=1)

        (x_r, x_z, x_n), (h_r, h_z, h_n) = x.tensor_split(3, dim=1), recurrent(h)
        r, z = torch.sigmoid(x_r + h_r), torch.sigmoid(x_z + h_z)
        n = torch.tanh(x_n + (r * h_n if reset_after else recurrent(r * h)[2]))
        return [(1 - z) * n + z * h]

    return layers.plain_layer(cell, input, [hx], batch_sizes, weights)


def make_layer(reset_after=True, **options):
    return layers.make_layer(3, **options) | {"reset_after": reset_after}


CASES = [
    Case(
        name="gru",
        function=fusedops.gru,
        reference=plain_gru,
        make=make_gru,
        variants={
            "forward": {},
            "reverse": {"is_reverse": True, "origin_mode": True, "with_bias": False, "with_h0": False},
        },
        sizes=st.fixed_dictionaries(
            layers.SIZES | {"with_h0": st.booleans(), "is_reverse": st.booleans(), "origin_mode": st.booleans()}
        ),
        data="input",
        weights=("weight",),
        flat_weights=True,
        mistakes=[
            Mistake(
                lambda a: {"input": a["input"][:, :-1]}, r"gru: .*`input` must have shape \[T, 3\*D\].*got \[6, 23\]"
            ),
            Mistake(lambda a: {"h0": a["h0"][:1]}, r"gru: .*`h0` must have shape \[N, D\].*N = 2.*got \[1, 8\]"),
            Mistake(lambda a: {"bias": a["bias"][0]}, r"gru: .*`bias` must have shape \[1, 3\*D\].*got \[24\]"),
            Mistake(lambda a: {"lengths": [3, 4]}, r"gru: .*`lengths` must sum to 6.*got 7"),
            Mistake(lambda a: {"activation": "gelu"}, r"gru: .*`activation` must be one of .*tanh.*got 'gelu'"),
            Mistake(lambda a: {"gate_activation": ""}, r"gru: .*`gate_activation` must be one of .*got ''"),
        ],
        golden="gru",
        has_kink=lambda arguments: "relu" in (arguments.get("activation"), arguments.get("gate_activation")),
    ),
    Case(
        name="gru_layer",
        function=fused_layer,
        reference=plain_layer,
        make=make_layer,
        variants={
            "packed": {"directions": 2, "packed": True},
            "reset_before": {"directions": 2, "reset_after": False},
        },
        sizes=st.fixed_dictionaries(layers.LAYER_SIZES | {"reset_after": st.booleans()}),
        data="input",
        weights=("weight_ih", "weight_hh"),
        mistakes=[
            Mistake(lambda a: {"hx": a["hx"][:, :1]}, r"gru_layer: .*`hx` must hold the 2 sequences.*got 1"),
            Mistake(
                lambda a: {"hx": a["hx"].repeat(2, 1, 1)}, r"gru_layer: .*`hx` .* 1, the number of directions, got 2"
            ),
            Mistake(
                lambda a: {"weight_hh": a["weight_hh"].T}, r"gru_layer: .*`weight_hh` must have shape.*got \[8, 24\]"
            ),
            Mistake(
                lambda a: {"weight_hh_reverse": a["weight_hh"]}, r"gru_layer: .*`weight_ih_reverse` and .* together"
            ),
            Mistake(lambda a: {"bias_hh_reverse": a["bias_hh"]}, r"gru_layer: .*`bias_hh_reverse` need the reverse"),
            Mistake(
                lambda a: {"input": a["input"].flatten(0, 1), "batch_sizes": torch.tensor([2, 1, 2, 1])},
                r"gru_layer: .*`batch_sizes` must .*never rise.*got 2 at index 2",
            ),
        ],
    ),
]
GRU, LAYER = CASES

"""Paddle's operator, and the layer under fusedops.nn.GRU."""

import pytest
import torch
from hypothesis import strategies as st
from torch.nn.functional import linear
from torch.nn.utils.rnn import pad_sequence

import fusedops
from fusedops.ops.gru import gru_layer
from tests.contract.case import Case, Mistake

ACTIVATIONS = {"sigmoid": torch.sigmoid, "tanh": torch.tanh, "relu": torch.relu, "identity": lambda x: x}
PARAMETERS = [kind + way for way in ("", "_reverse") for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]


def masked_scan(cell, padded, present, h, reverse):
    """Over padded [steps, N, ...] input, leaving a state as it is where `present` [steps, N] is false."""
    outs = []
    for x, here in list(zip(padded, present, strict=True))[:: -1 if reverse else 1]:
        h = torch.where(here[:, None], cell(x, h), h)
        outs.append(h)
    return torch.stack(outs[:: -1 if reverse else 1]) if outs else h.new_zeros(0, *h.shape), h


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
        return u * h + (1 - u) * c if options.get("origin_mode") else (1 - u) * h + u * c

    padded = pad_sequence(input.split(lengths.tolist()))
    present = (torch.arange(len(padded))[:, None] < lengths).to(input.device)
    h = input.new_zeros(len(lengths), d) if h0 is None else h0
    out, _ = masked_scan(cell, padded, present, h, options.get("is_reverse"))
    return out.transpose(0, 1)[present.T]


def ragged_lengths(batch, length):
    """Out of order, with a mean of `length`. From three sequences on, one is empty."""
    lengths = torch.full((batch,), length)
    for index in range(0, batch - 1, 2):
        moved = length if index == 0 and batch > 2 else (index + length // 2) % (length + 1)
        lengths[index] -= moved
        lengths[index + 1] += moved
    return lengths


def make_gru(batch=2, length=3, width=8, with_bias=True, with_h0=True, **options):
    def randn(*size):
        return torch.randn(size, dtype=torch.float64)

    return {
        "input": randn(batch * length, 3 * width),
        "lengths": ragged_lengths(batch, length),
        "weight": randn(width, 3 * width) / max(width, 1) ** 0.5,
        "bias": randn(1, 3 * width) / 2 if with_bias else None,
        "h0": randn(batch, width) / 2 if with_h0 else None,
        **options,
    }


def as_one_tensor(out, h_n):
    return torch.cat([out.flatten(0, -2), h_n.transpose(0, 1).flatten(1)])


def fused_layer(input, hx, batch_sizes, reset_after, **weights):
    return as_one_tensor(*gru_layer(input, hx, [weights.get(name) for name in PARAMETERS], batch_sizes, reset_after))


def plain_layer(input, hx, batch_sizes, reset_after, **weights):
    padded, present = input, torch.ones(input.shape[:2], dtype=torch.bool, device=input.device)
    if batch_sizes is not None:
        present = (torch.arange(hx.shape[1]) < batch_sizes[:, None]).to(input.device)
        padded = input.new_zeros(*present.shape, input.shape[1]).index_put((present,), input)

    def walk(direction):
        w_ih, w_hh, b_ih, b_hh = (weights.get(name) for name in PARAMETERS[4 * direction :][:4])

        def cell(x, h):
            x_r, x_z, x_n = x.tensor_split(3, dim=1)
            h_r, h_z, h_n = linear(h, w_hh, b_hh).tensor_split(3, dim=1)
            r, z = torch.sigmoid(x_r + h_r), torch.sigmoid(x_z + h_z)
            n = torch.tanh(x_n + (r * h_n if reset_after else linear(r * h, w_hh, b_hh).tensor_split(3, dim=1)[2]))
            return (1 - z) * n + z * h

        return masked_scan(cell, linear(padded, w_ih, b_ih), present, hx[direction], reverse=direction == 1)

    outs, lasts = zip(*map(walk, range(len(hx))), strict=True)
    return as_one_tensor(torch.cat(outs, dim=2)[present], torch.stack(lasts))


def make_layer(batch=2, length=3, width=8, directions=1, packed=False, with_bias=True, reset_after=True):
    features = width + 1
    shapes = [(3 * width, features), (3 * width, width), (3 * width,), (3 * width,)] * directions
    weights = {
        name: torch.randn(shape, dtype=torch.float64) / features**0.5
        for name, shape in zip(PARAMETERS, shapes, strict=False)
        if with_bias or len(shape) == 2
    }
    input, batch_sizes = torch.randn(length, batch, features, dtype=torch.float64), None
    if packed:
        lengths = ragged_lengths(batch, length - 1) + 1 if length else torch.zeros(batch, dtype=torch.int64)
        input = input.flatten(0, 1)
        batch_sizes = (lengths > torch.arange(max(lengths.tolist(), default=0))[:, None]).sum(1)
    hx = torch.randn(directions, batch, width, dtype=torch.float64) / 2
    return {"input": input, "hx": hx, "batch_sizes": batch_sizes, "reset_after": reset_after, **weights}


# Around the micro-kernel's 6 rows, its vectors and panels, and the few steps below which weights are not packed.
SIZES = {
    "batch": st.sampled_from([1, 2, 3, 5, 6, 7, 12, 13, 27]),
    "length": st.integers(1, 5),
    "width": st.sampled_from([1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 48, 63, 64, 65, 80]),
    "with_bias": st.booleans(),
}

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
            SIZES | {"with_h0": st.booleans(), "is_reverse": st.booleans(), "origin_mode": st.booleans()}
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
        sizes=st.fixed_dictionaries(
            SIZES | {"directions": st.integers(1, 2), "packed": st.booleans(), "reset_after": st.booleans()}
        ),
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
CELLS = {
    "paddle": (GRU, {"is_reverse": True}),
    "torch": (LAYER, {"packed": True}),
    "torch_both_ways": (LAYER, {"packed": True, "directions": 2}),
    "reset_before": (LAYER, {"reset_after": False}),
}
each_cell = pytest.mark.parametrize(("case", "options"), CELLS.values(), ids=CELLS.keys())

"""The layer under fusedops.nn.RNN."""

import torch
from hypothesis import strategies as st
from torch.nn.functional import linear

from fusedops.ops.rnn import rnn_layer
from tests.contract.case import Case, Mistake
from tests.ops.recurrent import layers


def fused(input, hx, batch_sizes, nonlinearity, **weights):
    return layers.as_one_tensor(*rnn_layer(input, hx, layers.in_order(weights), batch_sizes, nonlinearity))


def plain(input, hx, batch_sizes, nonlinearity, **weights):
    def cell(own, x, h):
        return [getattr(torch, nonlinearity)(x + linear(h, own["weight_hh"], own["bias_hh"]))]

    return layers.plain_layer(cell, input, [hx], batch_sizes, weights)


def make(nonlinearity="tanh", **options):
    return layers.make_layer(1, **options) | {"nonlinearity": nonlinearity}


RNN = Case(
    name="rnn_layer_v2",
    function=fused,
    reference=plain,
    make=make,
    variants={"packed_relu": {"directions": 2, "packed": True, "nonlinearity": "relu"}},
    sizes=st.fixed_dictionaries(layers.LAYER_SIZES),
    data="input",
    weights=("weight_ih", "weight_hh"),
    mistakes=[
        Mistake(lambda a: {"nonlinearity": "gelu"}, r"rnn_layer_v2: .*`nonlinearity` must be tanh or relu, got 'gelu'")
    ],
    has_kink=lambda arguments: arguments["nonlinearity"] == "relu",
)
CASES = [RNN]

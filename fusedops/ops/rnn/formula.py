"""The RNN's op in ordinary torch ops, or as ONNX's own `RNN` node."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear

from fusedops.ops._recurrent import Direction, directions_of, formula, onnx


def rnn_layer(
    input: Tensor,
    hx: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    weight_ih_reverse: Tensor | None = None,
    weight_hh_reverse: Tensor | None = None,
    bias_ih_reverse: Tensor | None = None,
    bias_hh_reverse: Tensor | None = None,
    batch_sizes: Tensor | None = None,
    nonlinearity: str = "tanh",
) -> tuple[Tensor, ...]:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"rnn_layer: nonlinearity must be tanh or relu, got {nonlinearity!r}")
    reverse = weight_ih_reverse, weight_hh_reverse, bias_ih_reverse, bias_hh_reverse
    directions = directions_of((weight_ih, weight_hh, bias_ih, bias_hh), reverse)
    if torch.onnx.is_in_onnx_export():
        node = onnx.Node("RNN", {"activations": [nonlinearity.title()] * len(directions)})
        return onnx.layer(node, (0,), input, [hx], directions, batch_sizes)
    activation = torch.tanh if nonlinearity == "tanh" else torch.relu

    def make_cell(direction: Direction) -> Callable[..., tuple[Tensor]]:
        return lambda x, h: (activation(x + linear(h, direction.weight_hh, direction.bias_hh)),)

    return formula.layer(make_cell, input, [hx], directions, batch_sizes)

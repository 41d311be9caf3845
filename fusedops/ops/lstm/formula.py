"""The LSTM's op in ordinary torch ops."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import linear

from fusedops.ops._recurrent import Direction, directions_of, formula
from fusedops.ops.lstm import onnx


def lstm_layer(
    input: Tensor,
    hx: Tensor,
    cx: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    weight_hr: Tensor | None = None,
    weight_ih_reverse: Tensor | None = None,
    weight_hh_reverse: Tensor | None = None,
    bias_ih_reverse: Tensor | None = None,
    bias_hh_reverse: Tensor | None = None,
    weight_hr_reverse: Tensor | None = None,
    batch_sizes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    reverse = weight_ih_reverse, weight_hh_reverse, bias_ih_reverse, bias_hh_reverse, weight_hr_reverse
    directions = directions_of((weight_ih, weight_hh, bias_ih, bias_hh, weight_hr), reverse)
    if torch.onnx.is_in_onnx_export():
        return onnx.lstm_layer(input, hx, cx, directions, batch_sizes)
    return formula.layer(lambda each: functools.partial(_cell, each), input, [hx, cx], directions, batch_sizes)


def _cell(direction: Direction, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = (x + linear(h, direction.weight_hh, direction.bias_hh)).tensor_split(4, dim=1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    return h if direction.weight_hr is None else linear(h, direction.weight_hr), c

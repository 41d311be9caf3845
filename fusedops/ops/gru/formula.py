"""The two GRU ops in ordinary torch ops, under the same names and with the same arguments."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from fusedops.ops._recurrent import Direction, directions_of, formula
from fusedops.ops.gru import onnx

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "identity": lambda x: x,
}


def gru(
    input: Tensor,
    lengths: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    h0: Tensor | None = None,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
) -> Tensor:
    for name, value in (("activation", activation), ("gate_activation", gate_activation)):
        if value not in _ACTIVATIONS:
            raise ValueError(f"gru: {name} must be one of {', '.join(_ACTIVATIONS)}, got {value!r}")
    if torch.onnx.is_in_onnx_export():
        return onnx.gru(input, lengths, weight, bias, h0, activation, gate_activation, is_reverse, origin_mode)
    width = weight.shape[0]
    gate_weight = weight.flatten()[: 2 * width * width].view(width, 2 * width)
    candidate_weight = weight.flatten()[2 * width * width :].view(width, width)

    def cell(x: Tensor, h: Tensor) -> tuple[Tensor]:
        u, r = _ACTIVATIONS[gate_activation](x[:, : 2 * width] + h @ gate_weight).tensor_split(2, dim=1)
        c = _ACTIVATIONS[activation](x[:, 2 * width :] + (r * h) @ candidate_weight)
        return (u * h + (1 - u) * c if origin_mode else (1 - u) * h + u * c,)

    order, rows, batch_sizes = _by_time_step(lengths.tolist(), input.shape[0])
    packing = torch.tensor(rows, dtype=torch.int64, device=input.device)
    projected = input if bias is None else input + bias
    first = input.new_zeros(len(order), width) if h0 is None else h0[order]
    out, _ = formula.scan(cell, projected[packing], batch_sizes, [first], is_reverse)
    return out[packing.argsort()]


def gru_layer(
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
    reset_after: bool = True,
) -> tuple[Tensor, ...]:
    reverse = weight_ih_reverse, weight_hh_reverse, bias_ih_reverse, bias_hh_reverse
    directions = directions_of((weight_ih, weight_hh, bias_ih, bias_hh), reverse)
    if torch.onnx.is_in_onnx_export():
        return onnx.gru_layer(input, hx, directions, batch_sizes, reset_after)
    linear, width = torch.nn.functional.linear, hx.shape[2]

    def make_cell(direction: Direction) -> Callable[..., tuple[Tensor]]:
        w_gates, w_candidate = direction.weight_hh.split(2 * width)
        b_gates, b_candidate = (None, None) if direction.bias_hh is None else direction.bias_hh.split(2 * width)

        def cell(x: Tensor, h: Tensor) -> tuple[Tensor]:
            r, z = torch.sigmoid(x[:, : 2 * width] + linear(h, w_gates, b_gates)).tensor_split(2, dim=1)
            recurrent = (
                r * linear(h, w_candidate, b_candidate) if reset_after else linear(r * h, w_candidate, b_candidate)
            )
            return (z * h + (1 - z) * torch.tanh(x[:, 2 * width :] + recurrent),)

        return cell

    return formula.layer(make_cell, input, [hx], directions, batch_sizes)


def _by_time_step(lengths: list[int], total: int) -> tuple[list[int], list[int], list[int]]:
    """Return the sequences longest first, their rows step by step in that order, and the size of each step."""
    if min(lengths, default=0) < 0 or sum(lengths) != total:
        raise ValueError(f"gru: lengths must be non-negative and sum to the {total} rows of input, got {lengths}")
    starts = [0, *itertools.accumulate(lengths)]
    order = sorted(range(len(lengths)), key=lambda n: -lengths[n])
    steps: list[list[int]] = [[] for _ in range(max(lengths, default=0))]
    for n in order:
        for t in range(lengths[n]):
            steps[t].append(starts[n] + t)
    return order, [row for step in steps for row in step], [len(step) for step in steps]

"""A stack of recurrent layers, as `torch.lstm`, `torch.gru` and `torch.rnn_tanh` run one."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedops._torch import traced_as_constant
from fusedops.ops.dropout import dropout
from fusedops.ops.packed import layers
from fusedops.policy.devices import compute_capability

Weights = Sequence[Tensor | None]  # for both directions of each layer, as the operators take them
# From the input, first states, weights and batch sizes of one layer to its output and last states.
Layer = Callable[[Tensor, Sequence[Tensor], Weights, Tensor | None], tuple[Tensor, ...]]

_FIRST_CUDNN_WITH_BFLOAT16 = 91300


def in_slots(directions: Sequence[Sequence[Tensor]], slots: int, bidirectional: bool) -> list[Tensor | None]:
    """From torch's lists of weights, which leave out what a layer lacks, to `slots` places for each direction."""
    stride = slots if bidirectional else 2 * slots
    weights: list[Tensor | None] = [None] * (stride * len(directions))
    for index, given in enumerate(directions):
        places = (0, 1, 4) if len(given) == 3 else (0, 1, 2, 3, 4)  # a projection may come without biases
        for place, weight in zip(places, given, strict=False):
            weights[stride * index + place] = weight
    return weights


def run(
    layer: Layer, count: int, rate: float, x: Tensor, states: Sequence[Tensor], weights: Weights, sizes: Tensor | None
) -> tuple[Tensor, ...]:
    """`count` layers, with dropout between them, over time-major input, or over packed input with its batch `sizes`."""
    if count == 1:
        return layer(x, states, weights, sizes)
    each, lasts = len(weights) // count, []
    for index, firsts in enumerate(zip(*[state.chunk(count) for state in states], strict=True)):
        if index > 0 and rate > 0:
            x = dropout(x, float(rate))
        x, *last = layer(x, firsts, weights[each * index : each * (index + 1)], sizes)
        lasts.append(last)
    return x, *[torch.cat(parts) for parts in zip(*lasts, strict=True)]


def frozen_layer(mode: str) -> Layer:
    """For frozen weights. `mode` is torch's name of the cell, such as "LSTM" or "RNN_TANH"."""
    return functools.partial(layers.recurrence, mode.lower().removeprefix("rnn_"))


def is_onednns(x: Tensor, is_plain_lstm: bool) -> bool:
    """Whether torch hands the call to oneDNN. A plain LSTM has neither packed input nor a projection."""
    return is_plain_lstm and x.is_cpu and _has_onednn()


def autocast_dtype(x: Tensor, is_plain_lstm: bool) -> torch.dtype | None:
    """The dtype in which a vendor's kernel runs the whole of torch's layer under autocast, if one does."""
    if x.is_cuda:
        return _cuda_autocast_dtype(x.device, x.dtype, torch.get_autocast_dtype("cuda"), torch.backends.cudnn.enabled)
    return torch.get_autocast_dtype("cpu") if is_onednns(x, is_plain_lstm) else None


@traced_as_constant
def _has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


@traced_as_constant
def _cuda_autocast_dtype(device: torch.device, given: torch.dtype, lower: torch.dtype, cudnn: bool) -> torch.dtype:
    """torch runs cuDNN's recurrences in float16 whatever dtype autocast was given, and its own in that dtype."""
    if cudnn and given == torch.bfloat16 and (capability := compute_capability(device)) is not None:
        cudnn = capability >= 8 and (torch.backends.cudnn.version() or 0) >= _FIRST_CUDNN_WITH_BFLOAT16
    return torch.float16 if cudnn else lower

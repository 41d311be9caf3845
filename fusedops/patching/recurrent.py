"""Answers `torch.lstm`, `torch.gru`, `torch.rnn_tanh` and `torch.rnn_relu`, which torch's recurrent layers call."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedops._torch import has_address
from fusedops.nn import _recurrent_stack as stack
from fusedops.ops.gru import gru_layer
from fusedops.ops.lstm import lstm_layer
from fusedops.ops.packed.layers import takes_recurrence
from fusedops.ops.rnn import rnn_layer
from fusedops.policy import outcomes
from fusedops.policy.devices import device_obstacle, dropout_obstacle
from fusedops.policy.guards import (
    NOT_INFERENCE,
    dtype_obstacle,
    holding_obstacle,
    is_autocast,
    is_frozen,
    unusual_tensor,
)
from fusedops.policy.limits import TOO_SMALL, is_short_recurrence, recurrence_obstacle

KIND = "recurrence"

_GATES = {"lstm": 4, "gru": 3, "rnn": 1}


def layer_obstacle(layer: Any) -> str | None:
    """Why this layer of torch's cannot run on our kernels whatever its input, or None."""
    # Not the weights by name, since reading a parametrized one would run the user's code.
    weights: list[nn.Parameter] = list(layer.parameters())
    if obstacle := holding_obstacle(weights, in_call=False):
        return obstacle
    if not weights:
        return None
    operator, weight = layer.mode.lower().partition("_")[0], weights[0]
    slower = recurrence_obstacle(weight, layer.hidden_size, None)
    return slower or device_obstacle(operator, weight, weight.dtype, patched=True, load=False)


def note(layer: nn.Module, obstacle: str | None) -> None:
    if obstacle in (None, TOO_SMALL):
        outcomes.note_block(layer, obstacle)
    else:
        outcomes.note_unfused(layer, obstacle, layer_obstacle)


def _answer(function: str, layer: stack.Layer, *args: Any, **kwargs: Any) -> Any:
    operator = function.partition("_")[0]
    if len(args) != 9 or kwargs:
        return NotImplemented
    if isinstance(args[3], bool):
        (x, hx, flat, _, count, rate, trains, bidirectional, batch_first), sizes = args, None
    else:
        (x, sizes, hx, flat, _, count, rate, trains, bidirectional), batch_first = args, False
    states, rate = list(hx) if operator == "lstm" else [hx], rate if trains else 0.0
    if obstacle := _tensors_obstacle(x, states, flat):
        return obstacle
    each = len(flat) // max(count * (1 + bidirectional), 1)
    steps = x.transpose(0, 1) if batch_first and x.dim() == 3 else x
    if not _fit(operator, steps, sizes, states, flat, each, count * (1 + bidirectional)):
        return NotImplemented
    is_plain_lstm = operator == "lstm" and sizes is None and each % 2 == 0
    lower = stack.autocast_dtype(x, is_plain_lstm) if is_autocast(x) else None
    if has_frozen := any(map(is_frozen, flat)):
        if not takes_recurrence(x, states, flat):
            return NOT_INFERENCE
        layer = stack.frozen_layer(function)
    elif sizes is None and is_short_recurrence(function.upper(), x, batch_first, states[-1].shape[-1]):
        return TOO_SMALL
    elif not torch.compiler.is_exporting():  # where torch's function would be unrolled to one length
        onednn_dtype = (lower or x.dtype) if stack.is_onednns(x, is_plain_lstm) else None
        slower = recurrence_obstacle(x, states[-1].shape[-1], onednn_dtype)
        if obstacle := slower or (dropout_obstacle(x, patched=True) if rate > 0 else None):
            return obstacle
    if obstacle := device_obstacle("packed" if has_frozen else operator, x, x.dtype, patched=True, load=True):
        return obstacle

    # Our operators save their inputs and output, where torch mostly saves copies. The caller may rely on that and
    # change them in place, so we copy them too.
    is_saved = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *states, *flat))
    steps, *states = (
        tensor.to(lower or tensor.dtype, memory_format=torch.contiguous_format, copy=is_saved)
        for tensor in (steps, *states)
    )
    flat = flat if lower is None else [weight.to(lower) for weight in flat]
    directions = [flat[start : start + each] for start in range(0, len(flat), each)]
    weights = stack.in_slots(directions, 5 if operator == "lstm" else 4, bidirectional)
    with torch.autocast(x.device.type, enabled=False) if lower else contextlib.nullcontext():
        out, *lasts = stack.run(layer, count, rate, steps, states, weights, sizes)
    out = out.clone() if is_saved else out
    return out.transpose(0, 1) if batch_first else out, *lasts


def _tensors_obstacle(x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor]) -> str | None:
    if obstacle := holding_obstacle(weights, in_call=True):
        return obstacle
    for name, tensor in (("its input", x), *(("its first state", state) for state in states)):
        if kind := unusual_tensor(tensor):
            return f"{name} is {kind}"
        if weights and (dtype_obstacle(tensor, weights[0]) or tensor.device != weights[0].device):
            return f"{name} differs from its weights in dtype or device"
    return None


def _fit(operator: str, x: Tensor, sizes: Any, states: Any, weights: Any, each: int, directions: int) -> bool:
    """Whether the shapes agree, with `each` weights for a direction. If not, torch runs, and raises its own error."""
    if each < 2 or len(weights) != each * directions or len(states) != 1 + (operator == "lstm") or x.numel() == 0:
        return False
    if x.dim() != (3 if sizes is None else 2) or any(state.dim() != 3 or len(state) != directions for state in states):
        return False
    rows = _GATES[operator] * states[-1].shape[2]
    if weights[0].shape != (rows, x.shape[-1]) or weights[1].shape != (rows, states[0].shape[2]):
        return False
    if sizes is not None:
        return not has_address(sizes) or all(state.shape[1] == sizes[0] for state in states)
    return all(state.shape[1] == x.shape[1] for state in states)


def _lstm(x: Tensor, states: Any, weights: Any, sizes: Any) -> Any:
    return lstm_layer(x, states[0], states[1], weights, sizes)


def _gru(x: Tensor, states: Any, weights: Any, sizes: Any) -> Any:
    return gru_layer(x, states[0], weights, sizes, True)


def _rnn(nonlinearity: str, x: Tensor, states: Any, weights: Any, sizes: Any) -> Any:
    return rnn_layer(x, states[0], weights, sizes, nonlinearity)


ANSWERS = {
    "lstm": functools.partial(_answer, "lstm", _lstm),
    "gru": functools.partial(_answer, "gru", _gru),
    "rnn_tanh": functools.partial(_answer, "rnn_tanh", functools.partial(_rnn, "tanh")),
    "rnn_relu": functools.partial(_answer, "rnn_relu", functools.partial(_rnn, "relu")),
}

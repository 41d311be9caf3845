"""Whole layers on frozen weights, for a plain eager call that needs no gradient. Each gives None for any other call.

Those others reach the same product through torch's own operators, which takes longer and lets autograd see them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from fusedops._torch import (
    any_requires_grad,
    forward_mode_active,
    has_dispatch_modes,
    is_intercepted,
    is_jit_tracing,
    transforms_active,
)
from fusedops.ops.packed import ops
from fusedops.ops.packed.weight import factor_of, fits, multiply

Projection = tuple[Tensor, Tensor | None, bool]  # the weight, the bias, and whether the weight is [outputs, inputs]


def is_inference(*tensors: Tensor | None) -> bool:
    if is_intercepted():  # which a mere function mode is too
        is_traced = is_compiling() or is_jit_tracing() or has_dispatch_modes()
        if is_traced or transforms_active() or forward_mode_active() or torch.is_autocast_enabled("cpu"):
            return False
    return not (is_grad_enabled() and any_requires_grad(*tensors))


def linear(x: Any, weight: Any, bias: Any = None, is_out_by_in: bool = True) -> Tensor | None:
    return multiply(x, weight, bias, is_out_by_in) if is_inference(x, weight, bias) else None


def feedforward(
    x: Tensor, first: Projection, up: Projection | None, last: Projection, activation: str, norm: Any, adds: bool
) -> Tensor | None:
    """`norm` is None, or its weight, its bias, epsilon and whether it comes first."""
    scale, shift, epsilon, is_first = norm or (None, None, None, False)
    gate = up or first
    if not is_inference(x, *first[:2], *gate[:2], *last[:2], scale, shift):
        return None
    one, two, dtype = factor_of(first[0], first[2]), factor_of(last[0], last[2]), x.dtype
    gated = one if up is None else factor_of(up[0], up[2])
    if not (one and two and gated and gated[1:] == one[1:] and (two.format, two.inputs) == one[1:3]):
        return None
    width, hidden, outputs = one.inputs, one.outputs, two.outputs
    if not (first[0].dtype is gate[0].dtype is last[0].dtype is dtype and fits(x, dtype, width)):
        return None
    if outputs != width and (norm or adds):
        return None
    ups = (None, None) if up is None else (gated.bytes, up[1])
    options = one.format, hidden, outputs, activation, epsilon, is_first, adds
    out: Tensor = ops.packed_feedforward(x, one.bytes, first[1], *ups, two.bytes, last[1], scale, shift, *options)
    return out


def takes_recurrence(x: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor | None]) -> bool:
    """`weights` are those of all layers and directions."""
    if not is_inference(x, *states, *weights):
        return False
    given = [weight for weight in weights if weight is not None]
    factors = [factor_of(weight) for weight in given if weight.dim() == 2]
    if not all(factors) or len({factor.format for factor in factors if factor}) != 1:
        return False
    return all(each.dtype is x.dtype and each.is_cpu for each in (x, *states, *given))


def recurrence(cell: str, x: Tensor, states: Sequence[Tensor], weights: Any, sizes: Any) -> tuple[Tensor, ...]:
    """One layer, as `lstm_layer` and its kin take and give it. `takes_recurrence` must hold."""
    slots, results = len(weights) // 2, []
    for index in range(len(states[0])):
        weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = (*weights[index * slots : (index + 1) * slots], None)[:5]
        ih, hh, hr = (factor and factor.bytes for factor in map(factor_of, (weight_ih, weight_hh, weight_hr)))
        hx, cx = states[0][index], states[1][index] if cell == "lstm" else None
        options = weights[0]._packing.format, cell, index == 1
        results.append(ops.packed_recurrence(x, hx, cx, ih, hh, bias_ih, bias_hh, hr, sizes, *options))
    outs, *lasts = zip(*results, strict=True)
    return outs[0] if len(outs) == 1 else torch.cat(outs, -1), *map(torch.stack, lasts[: len(states)])

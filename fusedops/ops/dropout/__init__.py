"""Dropout, as `torch.nn.functional` has it."""

from typing import Any

import torch
from torch import Tensor

from fusedops._torch import transforms_active
from fusedops.ops import _masks
from fusedops.ops._plain_tensors import is_plain_on_cpu
from fusedops.ops.dropout import formula
from fusedops.policy.limits import is_small_dropout

_ops = _masks.ops
_ops.dropout.set_formula(formula.dropout)


@_ops.dropout.set_grad
def _dropout_grad(grad_out: Tensor, seed: Tensor, rate: float) -> Tensor:
    """For higher derivatives. Taken through the formula, they would need `x` to be kept."""
    grad: Tensor = _ops.dropout(grad_out, seed, rate)
    return grad


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zeroes each element with probability `p`, and divides the others by `1 - p`.

    In eager mode the result is torch's to the last bit, from the same seed. It keeps the input's order in memory, such
    as channels last. The backward pass keeps one bit for each element.

    These calls fall back to torch's function:

    - a call too small to gain
    - `training=False`, a rate of 0 or 1, or a rate that is a tensor
    - anything but a plain floating-point tensor on the CPU
    - in eager mode, an empty or expanded tensor, or a call under `torch.func`
    """
    if training is False and type(p) is float and 0 <= p <= 1 and type(input) is Tensor:
        return input
    out: Tensor = on_kernel(input, p, inplace) if training is True and not is_small_dropout(input) else NotImplemented
    return torch.nn.functional.dropout(input, p, training, inplace) if out is NotImplemented else out


def on_kernel(input: Tensor, p: float, inplace: bool) -> Any:
    """Dropout in training, or NotImplemented for a call that the kernel does not take."""
    if not (isinstance(p, float) and 0 < p < 1 and is_plain_on_cpu(input)) or not _can_draw_for(input):
        return NotImplemented
    seed = _masks.draw(input, (input.numel(), p))
    out: Tensor
    if input.is_contiguous():
        out = _ops.dropout(input, seed, p)
    else:
        # As in torch, the mask and the result follow the input's order in memory, such as channels last.
        order = _outermost_first(input)
        out = _ops.dropout(input.permute(order), seed, p).permute([order.index(axis) for axis in range(len(order))])
    return input.copy_(out) if inplace else out


def _can_draw_for(x: Tensor) -> bool:
    """Only torch knows its order for axes that overlap in memory, and under vmap. It returns an empty input itself."""
    if _masks.takes_seeds(x):
        return True
    if x.numel() == 0 or transforms_active() or _masks.is_left_to_torch(x):
        return False
    if x.is_contiguous():
        return True
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return 0 not in strides and not any(stride in strides[:axis] for axis, stride in enumerate(strides))


def _outermost_first(tensor: Tensor) -> list[int]:
    """Sorted by hand, since Dynamo sorts nothing by a symbolic stride. An expanded tensor has no order of its own."""
    strides = tensor.stride()
    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, strides, strict=True)):
        return list(range(len(strides)))
    order: list[int] = []
    for axis, stride in enumerate(strides):
        order.insert(len([other for other in order if strides[other] >= stride]), axis)
    return order

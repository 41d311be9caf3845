"""The losses' ops, and what their two public functions ask alike."""

import operator
from typing import Any

import torch
from torch import Tensor

from fusedops.ops._builtin import builtin
from fusedops.ops._plain_tensors import KERNEL_DTYPES, is_plain
from fusedops.ops.cross_entropy import formula

ops = builtin("cross_entropy")
ops.cross_entropy.set_formula(formula.cross_entropy)
ops.linear_cross_entropy.set_formula(formula.linear_cross_entropy)
ops.linear_cross_entropy_step.set_formula(formula.linear_cross_entropy_step)


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@ops.linear_cross_entropy.set_infer
def _empty_loss(input: Tensor, target: Tensor, reduction: str, **rest: Any) -> Tensor:
    return input.new_empty(target.shape if reduction == "none" else (), dtype=computed_in(input.dtype))


@ops.cross_entropy.set_infer
def _empty_loss_and_softmaxes(input: Tensor, target: Tensor, reduction: str, **rest: Any) -> tuple[Tensor, Tensor]:
    loss = _empty_loss(input, target, reduction)
    return loss, loss.new_empty((*target.shape, 2))


@ops.linear_cross_entropy_step.set_infer
def _empty_loss_and_gradients(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    reduction: str,
    for_input: bool,
    for_weight: bool,
    for_bias: bool,
    **rest: Any,
) -> tuple[Tensor | None, ...]:
    models = input if for_input else None, linear_weight if for_weight else None, linear_bias if for_bias else None
    return _empty_loss(input, target, reduction), *models


def is_autocast(tensor: Tensor) -> bool:
    device_type = "cpu" if tensor.is_cpu else tensor.device.type
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def as_index(ignore_index: int | Tensor) -> int:
    """torch takes a tensor of one integer too."""
    return operator.index(ignore_index) if isinstance(ignore_index, Tensor) else ignore_index


def has_kernel(input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, label_smoothing: float) -> bool:
    """Whether the targets are class indices, and the options usual ones. torch judges all others."""
    if not (is_plain(input) and input.dtype in KERNEL_DTYPES and is_plain(target) and target.dtype == torch.int64):
        return False
    if reduction not in ("mean", "sum", "none") or not isinstance(label_smoothing, (float, int)):
        return False
    return 0 <= label_smoothing <= 1 and (weight is None or _is_class_weight(weight, input))


def _is_class_weight(weight: Tensor, input: Tensor) -> bool:
    if not is_plain(weight) or weight.requires_grad or weight.dtype not in KERNEL_DTYPES:
        return False
    return weight.dtype == input.dtype or (is_autocast(input) and computed_in(weight.dtype) == computed_in(input.dtype))

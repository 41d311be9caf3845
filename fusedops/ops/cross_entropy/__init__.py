"""The cross-entropy loss, as `torch.nn.functional` has it."""

from typing import Any

import torch
from torch import Tensor

from fusedops.ops.cross_entropy.library import as_index, computed_in, has_kernel, is_autocast, ops
from fusedops.policy.limits import is_small_loss


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy between logits and their targets. It keeps no copy of the logits.

    Args:
        input: [C], [N, C] or [N, C, ...].
        target: a class index for each row, shaped like `input` without C. Class probabilities go to torch's function.
        weight: [C], a weight for each class.
        size_average, reduce: torch's deprecated spelling of `reduction`.
        ignore_index: a row with this target adds nothing to the loss, and has a gradient of zeros.
        reduction: "mean", "sum" or "none".
    """
    options = weight, size_average, ignore_index, reduce, reduction, label_smoothing
    loss = NotImplemented if is_small_loss(input) else on_kernel(input, target, *options)
    return torch.nn.functional.cross_entropy(input, target, *options) if loss is NotImplemented else loss


def on_kernel(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """NotImplemented for a call that the kernel does not take."""
    if not (size_average is None and reduce is None and has_kernel(input, target, weight, reduction, label_smoothing)):
        return NotImplemented
    logits = input.movedim(1, -1) if input.dim() > 2 else input
    # With the classes outermost, as for an image, torch's kernel runs across the pixels and needs no transpose.
    if not _fit(logits, target, weight) or (logits.dim() > 2 and logits.stride(-1) != 1):
        return NotImplemented
    wide_weight = None if weight is None else weight.to(computed_in(input.dtype))
    loss = ops.cross_entropy(logits, target, wide_weight, reduction, as_index(ignore_index), label_smoothing)
    return loss if loss.dtype == input.dtype or is_autocast(input) else loss.to(input.dtype)


def _fit(logits: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    if logits.dim() == 0 or logits.shape[-1] == 0 or logits.shape[:-1] != target.shape:
        return False
    return weight is None or weight.shape == logits.shape[-1:]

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

    The forward pass reads the logits once, and keeps them and two numbers for each row. The backward pass writes their
    gradient in one pass. bfloat16 and float16 are computed in float32. Under autocast the loss is float32, and the
    logits are not cast. If the logits come straight from a linear layer, `linear_cross_entropy` saves their memory too.

    A target out of range is an `IndexError` on the CPU and a device-side assertion on CUDA, as in torch. Unlike torch,
    the kernel never reads an ignored row, so that row's gradient is zero even if it holds a NaN.

    These calls fall back to torch's function:

    - on the CPU, a call too small to gain
    - class probabilities as targets, or uint8 indices
    - three or more dimensions where the classes are not adjacent in memory, as in a contiguous `[N, C, H, W]`;
      `logits.transpose(1, 2)` of a `[batch, length, C]` does run on the kernel
    - `size_average` or `reduce`, or a `label_smoothing` that is not a Python number
    - a nested or sparse tensor, or a subclass such as DTensor
    - no classes, and any invalid call, so that the error is torch's

    Args:
        input: the logits: `[C]`, `[N, C]` or `[N, C, ...]`.
        target: int64 class indices, shaped like `input` without C.
        weight: `[C]`, a weight for each class. It gets no gradient.
        size_average, reduce: torch's deprecated spelling of `reduction`.
        ignore_index: a row with this target adds nothing to the loss.
        reduction: "mean", "sum" or "none". The mean is over the weights of the rows that are not ignored, and is NaN if
            there are none.
        label_smoothing: from 0 to 1.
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

"""The losses' ops in ordinary torch ops. A loss is float32 beside a half type."""

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The classes are the last dimension."""
    logits = _widened(input).reshape(target.numel(), input.shape[-1])
    loss = F.cross_entropy(
        logits,
        target.flatten(),
        None if weight is None else weight.detach().to(logits.dtype),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return loss.view(target.shape) if reduction == "none" else loss


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    logits = F.linear(input, linear_weight, linear_bias)
    return cross_entropy(logits, target, weight, reduction, ignore_index, label_smoothing)


def linear_cross_entropy_step(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    for_input: bool = True,
    for_weight: bool = True,
    for_bias: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """The loss, and the gradients of its sum."""
    logits = _widened(F.linear(input, linear_weight, linear_bias))
    classes = torch.arange(logits.shape[-1], device=logits.device)
    weights = torch.ones_like(classes, dtype=logits.dtype) if weight is None else weight.detach()
    counted = (target != ignore_index).unsqueeze(-1)
    on_target = (counted & (target.unsqueeze(-1) == classes)) * weights
    wanted = (1 - label_smoothing) * on_target + label_smoothing / max(len(classes), 1) * weights
    slopes = logits.softmax(-1) * wanted.sum(-1, keepdim=True) - wanted
    slopes = torch.where(counted, slopes / on_target.sum() if reduction == "mean" else slopes, 0).to(input.dtype)
    return (
        cross_entropy(logits, target, weight, reduction, ignore_index, label_smoothing),
        slopes @ linear_weight if for_input else None,
        slopes.T @ input if for_weight else None,
        slopes.sum(0) if for_bias and linear_bias is not None else None,
    )


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

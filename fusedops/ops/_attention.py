"""What gated and scaled dot-product attention share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# As in csrc/ops/attention/score_grid.h
MAX_BIASES = 16
MAX_BATCH_AXES = 8


def attention_weights(q: Tensor, k: Tensor, biases: Sequence[Tensor]) -> Tensor:
    """From q [..., R, C], already scaled, and k [..., K, C], to the softmax [..., R, K]."""
    scores = q @ k.transpose(-1, -2)
    for bias in biases:
        scores = torch.where(bias, scores, -math.inf) if bias.dtype == torch.bool else scores + bias
    # A row with no visible key attends to nothing. It is cleared before the softmax too, so no NaN meets a gradient.
    blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(blind, 0.0).softmax(-1).masked_fill(blind, 0.0)


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and not any(size != 1 and size != full for size, full in pairs)

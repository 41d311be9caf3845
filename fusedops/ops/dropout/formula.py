"""Dropout in ordinary torch ops, with the kernel's mask."""

from torch import Tensor

from fusedops.ops import _dropout


def dropout(x: Tensor, seed: Tensor, rate: float = 0.5) -> Tensor:
    return _dropout.dropout(x.reshape(-1), rate, _dropout.upscale(rate), seed).view(x.shape)

"""Rotary position embedding, which turns each pair of a row's two halves by an angle."""

import torch
from torch import Tensor

import fusedops


@fusedops.fuse("x: [..., T, 2*D], cos: [T, D], sin: [T, D] -> [..., T, 2*D]")
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

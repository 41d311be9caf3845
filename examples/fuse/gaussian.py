"""A Gaussian kernel times a matrix. The kernel's I x J entries are never in memory."""

import torch
from torch import Tensor

import fusedops


@fusedops.fuse("x: [I, D], y: [J, D], v: [J, E] -> [I, E]")
def gaussian(x: Tensor, y: Tensor, v: Tensor, *, gamma: float = 1.0) -> Tensor:
    return torch.exp(-gamma * (x[:, None] - y).square().sum(-1)) @ v

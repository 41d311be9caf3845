"""A matrix product in ordinary torch ops."""

import torch
from torch import Tensor


def matmul(input: Tensor, other: Tensor) -> Tensor:
    return torch.matmul(input, other)

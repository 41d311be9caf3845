"""Half a Sinkhorn iteration: the potential at the points x, from the potential g at the points y."""

import torch
from torch import Tensor

import fusedops


@fusedops.fuse("x: [I, D], y: [J, D], g: [J] -> [I]")
def sinkhorn(x: Tensor, y: Tensor, g: Tensor, *, eps: float = 0.1) -> Tensor:
    cost = 0.5 * (x[:, None] - y).square().sum(-1)
    return -eps * torch.logsumexp((g - cost) / eps, dim=1)

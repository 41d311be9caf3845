"""A linear-chain CRF's forward algorithm: the logarithm of the summed scores of every sequence of tags."""

import torch
from torch import Tensor

import fusedops


@fusedops.fuse("emissions: [T, B, K], transitions: [K, K], start: [K] -> [B]")
def crf(emissions: Tensor, transitions: Tensor, start: Tensor) -> Tensor:
    def step(alpha: Tensor, emission: Tensor) -> tuple[Tensor, None]:
        return torch.logsumexp(alpha[:, :, None] + transitions, dim=1) + emission, None

    alpha, _ = fusedops.scan(step, start + emissions[0], emissions[1:])
    return alpha.logsumexp(-1)

"""The sLSTM of xLSTM (Beck et al., 2024): exponential gates, a normaliser n and a stabiliser m."""

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops


@fusedops.fuse("x: [T, B, 4*H], r: [H, 4*H] -> [T, B, H]")
def slstm(x: Tensor, r: Tensor) -> Tensor:
    def step(state: tuple[Tensor, ...], x_t: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        h, c, n, m = state
        i, f, z, o = (x_t + h @ r).chunk(4, dim=-1)
        kept = F.logsigmoid(f) + m
        m = torch.maximum(kept, i)
        i, f = torch.exp(i - m), torch.exp(kept - m)
        c, n = f * c + i * torch.tanh(z), f * n + i
        h = torch.sigmoid(o) * c / n
        return (h, c, n, m), h

    zeros = x.new_zeros(x.shape[1], r.shape[0])
    return fusedops.scan(step, (zeros, zeros, zeros, zeros), x)[1]

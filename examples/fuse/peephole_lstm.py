"""An LSTM whose gates also see the cell (Gers and Schmidhuber, 2000), with the batch first."""

import torch
from torch import Tensor

import fusedops


@fusedops.fuse("x: [B, T, D], weight: [D+H, 4*H], bias: [4*H], peepholes: [3, H] -> [B, T, H]")
def peephole_lstm(x: Tensor, weight: Tensor, bias: Tensor, peepholes: Tensor, *, forget_bias: float = 1.0) -> Tensor:
    p_i, p_f, p_o = peepholes.unbind()

    def step(state: tuple[Tensor, Tensor], x_t: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        h, c = state
        i, g, f, o = (torch.cat([x_t, h], dim=1) @ weight + bias).split(h.shape[1], dim=1)
        c = torch.sigmoid(f + forget_bias + p_f * c) * c + torch.sigmoid(i + p_i * c) * torch.tanh(g)
        h = torch.sigmoid(o + p_o * c) * torch.tanh(c)
        return (h, c), h

    zeros = torch.zeros(x.size(0), p_i.size(0), dtype=x.dtype, device=x.device)
    return fusedops.scan(step, (zeros, zeros), x, dim=1)[1]

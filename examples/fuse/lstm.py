"""One layer of torch.nn.LSTM, with its weights. The input's product leaves the loop, and runs once for all steps."""

import torch.nn.functional as F
from torch import Tensor

import fusedops


@fusedops.fuse(
    "x: [T, B, D], h0: [B, H], c0: [B, H], w_ih: [4*H, D], w_hh: [4*H, H], bias: [4*H] -> [T, B, H], [B, H], [B, H]"
)
def lstm(x: Tensor, h0: Tensor, c0: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    def step(state: tuple[Tensor, Tensor], x_t: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
        h, c = state
        i, f, g, o = (F.linear(x_t, w_ih, bias) + F.linear(h, w_hh)).chunk(4, dim=-1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    (h, c), outputs = fusedops.scan(step, (h0, c0), x)
    return outputs, h, c

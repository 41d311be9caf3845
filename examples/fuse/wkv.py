"""RWKV-4's time mixing (Peng et al., 2023). The state is a numerator, a denominator and their shared exponent."""

import torch
from torch import Tensor

import fusedops


@fusedops.fuse("decay: [C], bonus: [C], k: [B, T, C], v: [B, T, C] -> [B, T, C]")
def wkv(decay: Tensor, bonus: Tensor, k: Tensor, v: Tensor) -> Tensor:
    w = -torch.exp(decay)

    def step(state: tuple[Tensor, ...], inputs: tuple[Tensor, Tensor]) -> tuple[tuple[Tensor, ...], Tensor]:
        (a, b, exponent), (k_t, v_t) = state, inputs
        top = torch.maximum(exponent, bonus + k_t)
        past, now = torch.exp(exponent - top), torch.exp(bonus + k_t - top)
        out = (past * a + now * v_t) / (past * b + now)
        top = torch.maximum(exponent + w, k_t)
        past, now = torch.exp(exponent + w - top), torch.exp(k_t - top)
        return (past * a + now * v_t, past * b + now, top), out

    zeros = torch.zeros_like(k[:, 0])
    return fusedops.scan(step, (zeros, zeros, zeros - 1e38), (k, v), dim=1)[1]

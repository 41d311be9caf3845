"""Trains one feed-forward block with fused_feedforward and with plain torch, and prints the speed-up."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedops

WIDTH, HIDDEN, DROPOUT, STEPS = 256, 1024, 0.1, 20


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH), nn.LayerNorm(WIDTH)

    def eager(self, x: Tensor) -> Tensor:
        hidden = F.dropout(F.gelu(self.up(x)), DROPOUT)
        return self.norm(x + F.dropout(self.down(hidden), DROPOUT))

    def fused(self, x: Tensor) -> Tensor:
        return fusedops.fused_feedforward(
            x,
            self.up.weight.t(),
            self.down.weight.t(),
            self.up.bias,
            self.down.bias,
            ln2_scale=self.norm.weight,
            ln2_bias=self.norm.bias,
            dropout1_rate=DROPOUT,
            dropout2_rate=DROPOUT,
            activation="gelu",
        )


def train(forward: Callable[[Block, Tensor], Tensor]) -> float:
    """Returns the median time of a step, in seconds."""
    torch.manual_seed(0)
    block, x = Block(), torch.randn(16, 128, WIDTH)
    target = x.roll(1, -1)
    optimizer = torch.optim.Adam(block.parameters(), lr=3e-3)
    losses, times = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.mse_loss(forward(block, x), target)
        loss.backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
        losses.append(loss.item())
    median = sorted(times)[STEPS // 2]
    print(f"{forward.__name__}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, {median * 1e3:.1f} ms a step")
    return median


if __name__ == "__main__":
    print(f"speed-up over eager: {train(Block.eager) / train(Block.fused):.2f}x")

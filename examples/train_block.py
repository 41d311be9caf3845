"""Trains one feed-forward block with fused_feedforward and with plain torch, and prints the speed-up."""

import statistics
import time
from collections.abc import Callable, Iterator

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


def train(forward: Callable[[Block, Tensor], Tensor]) -> Iterator[tuple[float, float]]:
    """Yields each step's loss, and its time in seconds."""
    torch.manual_seed(0)
    block, x = Block(), torch.randn(16, 128, WIDTH)
    target = x.roll(1, -1)
    optimizer = torch.optim.Adam(block.parameters(), lr=3e-3)
    for _ in range(STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.mse_loss(forward(block, x), target)
        loss.backward()
        optimizer.step()
        yield loss.item(), time.perf_counter() - start


def main() -> None:
    # The two take their steps in turn, so that whatever else the machine is doing slows both alike.
    rounds = list(zip(train(Block.eager), train(Block.fused), strict=True))
    for name, steps in zip(("eager", "fused"), zip(*rounds, strict=True), strict=True):
        losses, times = zip(*steps, strict=True)
        print(f"{name}: loss {losses[0]:.3f} -> {losses[-1]:.3f}, {statistics.median(times) * 1e3:.1f} ms a step")
    print(f"speed-up over eager: {statistics.median(eager / fused for (_, eager), (_, fused) in rounds):.2f}x")


if __name__ == "__main__":
    main()

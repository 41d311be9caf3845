"""The gated feed-forward's workloads: `nn.Linear` weights and no biases, as in Llama."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from benchmarks import feedforward
from benchmarks.harness.workload import Problem, Setting, Workload, near_floor


@dataclass(frozen=True)
class Size:
    rows: int
    width: int
    hidden: int
    activation: str = "silu"

    def __str__(self) -> str:
        return f"{self.rows} rows, {self.width} -> {self.hidden}, {self.activation}"

    def flops(self) -> float:
        return 6 * self.rows * self.width * self.hidden

    def build(self, setting: Setting) -> Problem:
        gate, up = (setting.randn(self.hidden, self.width, scale=self.width**-0.5) for _ in range(2))
        down = setting.randn(self.width, self.hidden, scale=self.hidden**-0.5)
        activate = getattr(F, self.activation)

        def fused(x: Tensor) -> Tensor:
            return fusedops.fused_gated_feedforward(x, gate.t(), up.t(), down.t(), activation=self.activation)

        def eager(x: Tensor) -> Tensor:
            return F.linear(activate(F.linear(x, gate)) * F.linear(x, up), down)

        return Problem([setting.randn(self.rows, self.width)], [gate, up, down], fused, eager)


PEERS = ("eager", "compiled")

WORKLOADS = [
    Workload("gated-train", Size(1024, 576, 1536), True, PEERS, near_floor(1.1), saved_targets={"eager": 0.55}),
    Workload(
        "gated-gpu-train",
        Size(16384, 1024, 4096),
        True,
        PEERS,
        {"fastest": 1},
        saved_targets={"fastest": 0.6},
        device="cuda",
        dtype=torch.bfloat16,
    ),
]

GROWTH = [(Size(1024, 256, 1024), Size(10240, 256, 1024))]


def random_shape(rng: random.Random) -> Size:
    plain = feedforward.random_shape(rng)
    return Size(plain.rows, plain.width, plain.hidden * 2 // 3, plain.activation)

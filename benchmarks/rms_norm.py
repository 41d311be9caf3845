"""The RMS norm's workloads, with a weight."""

import math
import random
from dataclasses import dataclass

import torch
from torch import Tensor

import fusedops
from benchmarks.harness.workload import Problem, Setting, Workload

EPS = 1e-6


@dataclass(frozen=True)
class Size:
    rows: int
    width: int

    def __str__(self) -> str:
        return f"{self.rows} rows of {self.width}"

    def flops(self) -> float:
        return 0

    def build(self, setting: Setting) -> Problem:
        weight = setting.randn(self.width)

        def fused(x: Tensor) -> Tensor:
            return fusedops.nn.functional.rms_norm(x, [self.width], weight, EPS)

        def eager(x: Tensor) -> Tensor:
            return torch.nn.functional.rms_norm(x, [self.width], weight, EPS)

        return Problem([setting.randn(self.rows, self.width)], [weight], fused, eager)


PEERS = ("eager", "compiled")

WORKLOADS = [
    Workload("rms-norm-train", Size(4096, 768), True, PEERS, {"fastest": 1.1}),
    Workload("rms-norm-gpu-train", Size(16384, 4096), True, PEERS, device="cuda", dtype=torch.bfloat16),
]

GROWTH = [(Size(4096, 768), Size(40960, 768)), (Size(4096, 768), Size(4096, 7680))]

SWEEP_WIDTHS = (32, 64, 100, 128, 257, 384, 576, 768, 1024, 2048, 4096, 5120)
SWEEP_ELEMENTS = 4e6  # keeps a call to a few milliseconds


def random_shape(rng: random.Random) -> Size:
    width = rng.choice(SWEEP_WIDTHS)
    return Size(round(math.exp(rng.uniform(0, math.log(SWEEP_ELEMENTS / width)))), width)

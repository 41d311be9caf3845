"""The losses' workloads: the mean over rows, none of which is ignored."""

import math
import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from benchmarks.harness.workload import Problem, Setting, Workload, near_floor


@dataclass(frozen=True)
class Logits:
    rows: int
    classes: int

    def __str__(self) -> str:
        return f"{self.rows} rows of {self.classes}"

    def flops(self) -> float:
        return 0

    def build(self, setting: Setting) -> Problem:
        target = torch.randint(self.classes, (self.rows,), device=setting.device)

        def fused(logits: Tensor) -> Tensor:
            return fusedops.nn.functional.cross_entropy(logits, target)

        def eager(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, target)

        return Problem([setting.randn(self.rows, self.classes)], [], fused, eager)


@dataclass(frozen=True)
class Head:
    rows: int
    width: int
    classes: int

    def __str__(self) -> str:
        return f"{self.rows} rows, {self.width} -> {self.classes}"

    def flops(self) -> float:
        return 2 * self.rows * self.width * self.classes

    def build(self, setting: Setting) -> Problem:
        target = torch.randint(self.classes, (self.rows,), device=setting.device)
        weight = setting.randn(self.classes, self.width, scale=self.width**-0.5)

        def fused(x: Tensor) -> Tensor:
            return fusedops.nn.functional.linear_cross_entropy(x, weight, target)

        def eager(x: Tensor) -> Tensor:
            return F.cross_entropy(F.linear(x, weight), target)

        return Problem([setting.randn(self.rows, self.width)], [weight], fused, eager)


PEERS = ("eager", "compiled")

WORKLOADS = [
    Workload("cross-entropy-train", Logits(512, 49152), True, PEERS, {"fastest": 1.2}),
    Workload("linear-cross-entropy-train", Head(1024, 576, 49152), True, PEERS, near_floor(1.12)),
    Workload("cross-entropy-gpu-train", Logits(8192, 128000), True, PEERS, device="cuda", dtype=torch.bfloat16),
    Workload(
        "linear-cross-entropy-gpu-train",
        Head(8192, 2048, 128000),
        True,
        PEERS,
        {"fastest": 1.0},
        device="cuda",
        dtype=torch.bfloat16,
    ),
]

GROWTH = [
    (Logits(256, 8192), Logits(2560, 8192)),
    (Logits(256, 8192), Logits(256, 81920)),
    (Head(512, 128, 4096), Head(5120, 128, 4096)),
    (Head(512, 128, 4096), Head(512, 128, 40960)),
]

SWEEP_CLASSES = (2, 10, 65, 256, 1000, 4096, 8000, 30522, 50257)
SWEEP_WIDTHS = (32, 64, 100, 256, 384, 768)
# These keep a call to some tens of milliseconds.
SWEEP_LOGITS = 4e6
SWEEP_MULTIPLICATIONS = 1e9


def random_shape(rng: random.Random) -> Logits | Head:
    classes, width = rng.choice(SWEEP_CLASSES), rng.choice(SWEEP_WIDTHS)

    def rows(most: float) -> int:
        return round(math.exp(rng.uniform(math.log(4), math.log(min(most, 2**15)))))

    if rng.random() < 0.5:
        return Logits(rows(SWEEP_LOGITS / classes), classes)
    return Head(rows(min(SWEEP_LOGITS, SWEEP_MULTIPLICATIONS / width) / classes), width, classes)

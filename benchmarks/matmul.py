"""The batched product's workloads: attention's scores. `patch` uses it for a half type that the CPU cannot multiply."""

import random
from dataclasses import dataclass

import torch

from benchmarks.harness.workload import Problem, Setting, Workload
from fusedops.ops.linear import bmm


@dataclass(frozen=True)
class Size:
    count: int
    length: int
    width: int

    def __str__(self) -> str:
        return f"{self.count} of {self.length} x {self.width} x {self.length}"

    def flops(self) -> float:
        return 2 * self.count * self.length**2 * self.width

    def build(self, setting: Setting) -> Problem:
        inputs = [setting.randn(self.count, self.length, self.width, scale=self.width**-0.25) for _ in range(2)]
        return Problem(inputs, [], lambda q, k: bmm(q, k.mT), lambda q, k: torch.bmm(q, k.mT))


WORKLOADS = [Workload("matmul-train", Size(48, 128, 64), True, dtype=torch.float16)]

GROWTH = [(Size(48, 128, 64), Size(480, 128, 64))]


def random_shape(rng: random.Random) -> Size:
    return Size(rng.choice((12, 32, 96)), rng.randint(64, 512), rng.choice((32, 64, 128)))

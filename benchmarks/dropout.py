"""Dropout on its own. In inference there is nothing to time, so the sweep's cases then race two identities."""

import math
import random
from dataclasses import dataclass
from functools import partial

import torch

import fusedops
from benchmarks.harness.workload import Problem, Setting, Workload


@dataclass(frozen=True)
class Size:
    rows: int
    width: int
    rate: float = 0.1

    def __str__(self) -> str:
        return f"{self.rows} x {self.width}, rate {self.rate}"

    def flops(self) -> float:
        return 0

    def build(self, setting: Setting) -> Problem:
        fused, eager = (
            partial(library.nn.functional.dropout, p=self.rate, training=setting.dropout)
            for library in (fusedops, torch)
        )
        return Problem([setting.randn(self.rows, self.width)], [], fused, eager, has_dropout=True)


WORKLOADS = [Workload("dropout-train", Size(4096, 768), True, ("eager", "compiled"), {"fastest": 6})]

GROWTH = [(Size(1024, 768), Size(10240, 768))]


def random_shape(rng: random.Random) -> Size:
    rows = round(math.exp(rng.uniform(0, math.log(4096))))
    return Size(rows, rng.choice([32, 100, 256, 384, 768, 1024]), rng.choice([0.1, 0.5]))

"""The linear map's workloads, with a bias. `patch` uses it only where it gains, and the sweep keeps to those sizes."""

import math
import random
from dataclasses import dataclass

import torch

from benchmarks.harness.workload import Problem, Setting, Workload
from fusedops.ops.linear import linear
from fusedops.policy.limits import product_gains


@dataclass(frozen=True)
class Size:
    rows: int
    inputs: int
    outputs: int

    def __str__(self) -> str:
        return f"{self.rows} rows, {self.inputs} -> {self.outputs}"

    def flops(self) -> float:
        return 2 * self.rows * self.inputs * self.outputs

    def build(self, setting: Setting) -> Problem:
        weights = [setting.randn(self.outputs, self.inputs, scale=self.inputs**-0.5), setting.randn(self.outputs)]
        return Problem(
            [setting.randn(self.rows, self.inputs)],
            weights,
            lambda x: linear(x, *weights),
            lambda x: torch.nn.functional.linear(x, *weights),
        )


WORKLOADS = [
    Workload("linear-train", Size(1024, 768, 768), True),
    Workload("linear-infer-short", Size(16, 768, 768), False),
]

GROWTH = [(Size(1024, 768, 768), Size(10240, 768, 768)), (Size(1024, 768, 768), Size(1024, 768, 7680))]

SWEEP_WIDTHS = (64, 128, 192, 256, 384, 500, 576, 768, 1024, 2048, 3072)
SWEEP_WORK = 1e9  # multiply-adds


def random_shape(rng: random.Random) -> Size:
    while True:
        inputs, outputs = rng.choices(SWEEP_WIDTHS, k=2)
        rows = round(math.exp(rng.uniform(0, math.log(SWEEP_WORK / inputs / outputs))))
        if product_gains(torch.empty(rows, inputs), outputs, is_layer=True):
            return Size(rows, inputs, outputs)

"""Frozen layers, whose weights are packed once, as ONNX Runtime's are. benchmarks.serving has whole models."""

import copy
from dataclasses import dataclass

import torch
from torch import nn

import fusedops
from benchmarks.harness.workload import Problem, Setting, Workload


def _frozen(layer: nn.Module) -> nn.Module:
    twin = copy.deepcopy(layer)
    fusedops.freeze(twin)
    return twin


@dataclass(frozen=True)
class FeedForward:
    rows: int
    width: int
    hidden: int

    def __str__(self) -> str:
        return f"{self.rows} rows, {self.width} -> {self.hidden}"

    def flops(self) -> float:
        return 4 * self.rows * self.width * self.hidden

    def build(self, setting: Setting) -> Problem:
        layer = fusedops.nn.FeedForward(self.width, self.hidden, activation="gelu", dtype=setting.dtype).eval()
        return Problem([setting.randn(self.rows, self.width)], list(layer.parameters()), _frozen(layer), layer._unfused)


@dataclass(frozen=True)
class Lstm:
    steps: int
    batch: int
    width: int

    def __str__(self) -> str:
        return f"{self.steps} steps, batch {self.batch}, {self.width}"

    def flops(self) -> float:
        return 16 * self.steps * self.batch * self.width**2

    def build(self, setting: Setting) -> Problem:
        layer = torch.nn.LSTM(self.width, self.width, dtype=setting.dtype).eval()
        frozen, x = _frozen(layer), setting.randn(self.steps, self.batch, self.width)
        return Problem([x], list(layer.parameters()), lambda x: frozen(x)[0], lambda x: layer(x)[0])


_SHAPES: dict[str, FeedForward | Lstm] = {
    "ffn-infer-short": FeedForward(16, 384, 1536),
    "ffn-infer-bert": FeedForward(1024, 768, 3072),
    "lstm-infer-dense": Lstm(100, 32, 256),
    "lstm-infer-stream": Lstm(500, 1, 128),
    "lstm-infer-step": Lstm(1, 1, 256),
}
WORKLOADS = [
    Workload(f"frozen-{name}", shape, False, ("eager", "ort"), {"fastest": 1}) for name, shape in _SHAPES.items()
]

# These two are run in training.
GROWTH: list[tuple[FeedForward, FeedForward]] = []
random_shape = None

"""One of `fusedops.nn`'s recurrent layers beside torch's, input projection included."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fusedops
from benchmarks.harness.workload import Problem, Setting, Workload, near_floor

BLOCKS = {"GRU": 3, "LSTM": 4, "RNN": 1}
WITH_ORT = ("eager", "ort")
# Keeps an eager training call of the sweep to some tens of milliseconds.
SWEEP_FLOPS = 1.2e9


@dataclass(frozen=True)
class Size:
    """With `shortest`, the input is packed, and its lengths are spread evenly from `steps` down to that."""

    layer: str
    steps: int
    batch: int
    width: int
    shortest: int | None = None
    features: int | None = None  # the input's width, if it is not the state's
    bidirectional: bool = False
    projection: int = 0

    def __str__(self) -> str:
        steps = self.steps if self.shortest is None else f"{self.shortest}-{self.steps}"
        features = f"{self.features} -> " if self.features else ""
        width = f"{self.width} -> {self.projection}" if self.projection else self.width
        return f"{steps} steps, batch {self.batch}, {features}{width}{', both ways' * self.bidirectional}"

    def lengths(self) -> Tensor:
        return torch.linspace(self.steps, self.shortest or self.steps, self.batch).round().long()

    def flops(self) -> float:
        depth = (self.projection or self.width) + (self.features or self.width)
        per_row = 2 * self.width * (BLOCKS[self.layer] * depth + self.projection)
        return per_row * int(self.lengths().sum()) * (1 + self.bidirectional)

    def build(self, setting: Setting) -> Problem:
        features = self.features or self.width
        options = {"bidirectional": self.bidirectional} | ({"proj_size": self.projection} if self.projection else {})
        eager = getattr(torch.nn, self.layer)(features, self.width, **options).to(setting.device, setting.dtype)
        eager.requires_grad_(setting.train)
        fused = getattr(fusedops.nn, self.layer)(features, self.width, **options, device="meta")
        for name, parameter in eager.named_parameters():
            setattr(fused, name, parameter)

        x = setting.randn(self.steps, self.batch, features)
        widths = [self.projection or self.width, self.width] if self.layer == "LSTM" else [self.width]
        states = [setting.randn(1 + self.bidirectional, self.batch, width, scale=0.5) for width in widths]
        batch_sizes = None
        if self.shortest is not None:
            packed = pack_padded_sequence(x.detach(), self.lengths())
            x, batch_sizes = packed.data.requires_grad_(setting.train), packed.batch_sizes

        def as_hx(states: tuple[Tensor, ...]) -> Any:
            return states if len(states) > 1 else states[0]

        def outputs_of(layer: torch.nn.Module) -> Callable[..., Tensor]:
            if batch_sizes is None:
                return lambda x, *states: layer(x, as_hx(states))[0]
            return lambda x, *states: layer(PackedSequence(x, batch_sizes), as_hx(states))[0].data

        return Problem([x, *states], list(eager.parameters()), fused=outputs_of(fused), eager=outputs_of(eager))


def workloads(layer: str, floors: dict[str, float], saved: float) -> Iterator[Workload]:
    """`floors` are some rows' targets as multiples of the floor, and `saved` is a share of eager's memory."""
    name, dense = layer.lower(), Size(layer, 100, 32, 256)
    rows = {
        "train-dense": (dense, ("eager",)),
        "train-ragged": (Size(layer, 200, 64, 128, shortest=20), ("eager",)),
        "infer-dense": (dense, WITH_ORT),
        "infer-stream": (Size(layer, 500, 1, 128), WITH_ORT),
        "infer-step": (Size(layer, 1, 1, 256), ("eager",)),
    }
    for row, (size, peers) in rows.items():
        saved_targets = {"eager": saved} if row == "train-dense" else {}
        targets = near_floor(floors[row]) if row in floors else {"fastest": 1}
        yield Workload(f"{name}-{row}", size, "train" in row, peers, targets, saved_targets)


def gpu_workloads(layer: str) -> Iterator[Workload]:
    for shortest, width, dtype in itertools.product((None, 26), (64, 128, 256), (torch.bfloat16, torch.float32)):
        yield Workload(
            f"{layer.lower()}-gpu-{'ragged' if shortest else 'dense'}-{width}-{str(dtype).removeprefix('torch.')}",
            Size(layer, 256, 64, width, shortest),
            train=True,
            targets={"eager": 1.5 if shortest else 1},
            device="cuda",
            dtype=dtype,
        )


def growth(layer: str) -> list[tuple[Size, Size]]:
    return [
        (Size(layer, 100, 16, 64, shortest=10), Size(layer, 1000, 16, 64, shortest=100)),
        (Size(layer, 100, 16, 128), Size(layer, 1000, 16, 128)),
        (Size(layer, 20, 32, 128), Size(layer, 20, 320, 128)),
    ]


def random_size(layer: str, rng: random.Random) -> Size:
    width = rng.choice([16, 24, 32, 50, 64, 100, 128, 200, 256, 300, 384, 512, 768, 1024])
    while True:
        steps = rng.choice([1, 2, 4, 8, 20, 35, 100, 300])
        batch = rng.choice([1, 1, 2, 3, 8, 16, 32, 64, 256])
        size = Size(
            layer,
            steps,
            batch,
            width,
            shortest=max(steps // 5, 1) if steps > 1 and batch > 1 and rng.random() < 0.3 else None,
            features=rng.choice([None, None, 10, 40, 300]),
            bidirectional=rng.random() < 0.25,
            projection=width // 2 if layer == "LSTM" and rng.random() < 0.15 else 0,
        )
        if size.flops() <= SWEEP_FLOPS:
            return size

"""One layer of `fusedops.nn.GRU` beside `torch.nn.GRU`, input projection included."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import fusedops
from benchmarks.harness.workload import Problem, Setting, Workload


@dataclass(frozen=True)
class Size:
    """With `shortest`, the input is packed, and its lengths are spread evenly from `steps` down to that."""

    steps: int
    batch: int
    width: int
    shortest: int | None = None
    features: int | None = None  # the input's width, if it is not the state's
    bidirectional: bool = False

    def __str__(self) -> str:
        steps = self.steps if self.shortest is None else f"{self.shortest}-{self.steps}"
        features = f"{self.features} -> " if self.features else ""
        return f"{steps} steps, batch {self.batch}, {features}{self.width}{', both ways' * self.bidirectional}"

    def lengths(self) -> Tensor:
        return torch.linspace(self.steps, self.shortest or self.steps, self.batch).round().long()

    def flops(self) -> float:
        per_row = 2 * 3 * self.width * (self.width + (self.features or self.width))
        return per_row * int(self.lengths().sum()) * (1 + self.bidirectional)

    def build(self, setting: Setting) -> Problem:
        features = self.features or self.width
        eager = torch.nn.GRU(features, self.width, bidirectional=self.bidirectional).to(setting.device, setting.dtype)
        eager.requires_grad_(setting.train)
        fused = fusedops.nn.GRU(features, self.width, bidirectional=self.bidirectional, device="meta")
        for name, parameter in eager.named_parameters():
            setattr(fused, name, parameter)

        x = setting.randn(self.steps, self.batch, features)
        hx = setting.randn(1 + self.bidirectional, self.batch, self.width, scale=0.5)
        batch_sizes = None
        if self.shortest is not None:
            packed = pack_padded_sequence(x.detach(), self.lengths())
            x, batch_sizes = packed.data.requires_grad_(setting.train), packed.batch_sizes

        def outputs_of(layer: torch.nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
            if batch_sizes is None:
                return lambda x, hx: layer(x, hx)[0]
            return lambda x, hx: layer(PackedSequence(x, batch_sizes), hx)[0].data

        return Problem([x, hx], list(eager.parameters()), fused=outputs_of(fused), eager=outputs_of(eager))


DENSE = Size(100, 32, 256)
RAGGED = Size(200, 64, 128, shortest=20)
WITH_ORT = ("eager", "ort")

WORKLOADS = [
    Workload("gru-train-dense", DENSE, train=True, targets={"fastest": 2.3}, saved_targets={"eager": 0.75}),
    Workload("gru-train-ragged", RAGGED, train=True, targets={"fastest": 10}),
    Workload("gru-infer-dense", DENSE, train=False, peers=WITH_ORT, targets={"fastest": 1.5}),
    Workload("gru-infer-stream", Size(500, 1, 128), train=False, peers=WITH_ORT, targets={"fastest": 1.5}),
    Workload("gru-infer-step", Size(1, 1, 256), train=False),
    *(
        Workload(
            f"gru-gpu-{'ragged' if shortest else 'dense'}-{width}-{str(dtype).removeprefix('torch.')}",
            Size(256, 64, width, shortest),
            train=True,
            targets={"eager": 1.5 if shortest else 1},
            device="cuda",
            dtype=dtype,
        )
        for shortest in (None, 26)
        for width in (64, 128, 256)
        for dtype in (torch.bfloat16, torch.float32)
    ),
]

GROWTH = [
    (Size(100, 16, 64, shortest=10), Size(1000, 16, 64, shortest=100)),
    (Size(100, 16, 128), Size(1000, 16, 128)),
    (Size(20, 32, 128), Size(20, 320, 128)),
]

# Keeps an eager training call of the sweep to some tens of milliseconds.
SWEEP_FLOPS = 1.2e9


def random_shape(rng: random.Random) -> Size:
    width = rng.choice([16, 24, 32, 50, 64, 100, 128, 200, 256, 300, 384, 512, 768, 1024])
    while True:
        steps = rng.choice([1, 2, 4, 8, 20, 35, 100, 300])
        batch = rng.choice([1, 1, 2, 3, 8, 16, 32, 64, 256])
        size = Size(
            steps,
            batch,
            width,
            shortest=max(steps // 5, 1) if steps > 1 and batch > 1 and rng.random() < 0.3 else None,
            features=rng.choice([None, None, 10, 40, 300]),
            bidirectional=rng.random() < 0.25,
        )
        if size.flops() <= SWEEP_FLOPS:
            return size

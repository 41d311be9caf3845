"""The operators of examples/plugins, beside the same maths in plain torch."""

import contextlib
import functools
import math
import random
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from benchmarks.harness.workload import Problem, Setting, Workload

EXAMPLES = Path(__file__).resolve().parent.parent / "examples" / "plugins"


def snake(x: Tensor, alpha: Tensor) -> Tensor:
    return x + torch.sin(alpha * x) ** 2 / alpha


def lif(x: Tensor, decay: Tensor) -> Tensor:
    v, spikes = torch.zeros_like(x[0]), []
    for row in x.unbind():
        v = decay * v + row
        soft = torch.sigmoid(4 * (v - 1))
        spikes.append((v > 1) + (soft - soft.detach()))
        v = v - spikes[-1]
    return torch.stack(spikes)


def selective_scan(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    h, ys = u.new_zeros(len(u), *a.shape), []
    for u_t, delta_t, b_t, c_t in zip(u.unbind(1), delta.unbind(1), b.unbind(1), c.unbind(1), strict=True):
        h = torch.exp(delta_t[..., None] * a) * h + (delta_t * u_t)[..., None] * b_t[:, None]
        ys.append((h * c_t[:, None]).sum(-1))
    return torch.stack(ys, 1)


def huber_loss(prediction: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return (weight * F.huber_loss(prediction, target, reduction="none")).sum(dtype=torch.float32)


def kernel_density(points: Tensor, centres: Tensor, widths: Tensor) -> Tensor:
    return torch.exp(-0.5 * ((points[:, None] - centres) / widths) ** 2) @ (1 / (widths * math.sqrt(2 * math.pi)))


def biquad(x: Tensor, b0: Tensor, b1: Tensor, b2: Tensor, a1: Tensor, a2: Tensor) -> Tensor:
    s1 = s2 = torch.zeros_like(x[:, 0])
    ys = []
    for row in x.unbind(1):
        ys.append(b0 * row + s1)
        s1, s2 = b1 * row - a1 * ys[-1] + s2, b2 * row - a2 * ys[-1]
    return torch.stack(ys, 1)


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.tensor_split(2, -1)
    return F.silu(gate) * value


# An input's dimensions, and the range of its values.
Input = tuple[str, float, float]


@dataclass(frozen=True)
class Example:
    file: str
    inputs: Sequence[Input]
    eager: Callable[..., Tensor]
    call: Callable[..., Tensor] | None = None  # takes the library first; by default, the op of the file's name


def _sgd_eager(param: Tensor, velocity: Tensor, grad: Tensor) -> Tensor:
    return param.add_(velocity.mul_(0.9).add_(grad), alpha=0)


def _runs(values: Tensor) -> Tensor:
    return values.long()


BY_FILE = {
    example.file: example
    for example in (
        Example("snake", [("RC", -3, 3), ("C", 0.5, 1.5)], snake),
        Example("lif", [("TBC", -0.5, 1), ("C", 0.5, 0.95)], lif),
        Example(
            "selective_scan",
            [("BTD", -1, 1), ("BTD", 0.001, 0.1), ("DN", -16, -1), ("BTN", -1, 1), ("BTN", -1, 1)],
            selective_scan,
        ),
        Example("huber_loss", [("RC", -2, 2), ("RC", -2, 2), ("C", 0, 1)], huber_loss),
        Example("kernel_density", [("I", -3, 3), ("J", -3, 3), ("J", 0.5, 1)], kernel_density),
        Example("biquad", [("BTC", -1, 1), *[("C", -0.4, 0.4)] * 5], biquad, lambda ops, *x: ops.biquad(*x)[0]),
        Example(
            "pinn", [("RC", -2, 2), ("C", -1, 1)], lambda x, b: torch.tanh(x + b), lambda ops, *x: ops.bias_tanh(*x)
        ),
        Example("softplus", [("RC", -5, 5)], F.softplus),
        Example("rms_norm", [("RC", -2, 2), ("C", 0.5, 1.5)], lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
        Example("swiglu", [("RC", -2, 2)], swiglu),
        Example("concat", [("RC", -1, 1)] * 3, lambda *xs: torch.cat(xs, 1), lambda ops, *xs: ops.concat(xs, 1)),
        Example(
            "run_lengths",
            [("N", 0, 3)],
            lambda x: torch.unique_consecutive(_runs(x), return_counts=True)[1],
            lambda ops, x: ops.run_lengths(_runs(x))[1],
        ),
        # With a rate of 0, every call leaves the same parameters to compare.
        Example(
            "sgd_step",
            [("RC", -1, 1)] * 3,
            _sgd_eager,
            lambda ops, *xs: ops.sgd_step(*([x] for x in xs), torch.zeros(()))[0][0],
        ),
    )
}


@functools.cache
def _library(file: str) -> Any:
    if file == "pinn":  # its script gives the op a rule
        with torch.enable_grad(), contextlib.redirect_stdout(None):
            return runpy.run_path(str(EXAMPLES / "pinn.py"))["ops"]
    return fusedops.load(f"{file}_example", EXAMPLES / f"{file}.cpp")


class Size:
    def __init__(self, file: str, **sizes: int) -> None:
        self.example = BY_FILE[file]
        self.sizes = sizes

    def __str__(self) -> str:
        return f"{self.example.file}, " + ", ".join(f"{name} {size}" for name, size in self.sizes.items())

    def flops(self) -> float:
        return 0

    def build(self, setting: Setting) -> Problem:
        example, ops = self.example, _library(self.example.file)
        inputs = [torch.empty([self.sizes[dim] for dim in dims]).uniform_(*span) for dims, *span in example.inputs]
        inputs = [each.to(setting.device, setting.dtype).requires_grad_(setting.train) for each in inputs]
        fused = functools.partial(example.call, ops) if example.call else getattr(ops, example.file)
        return Problem(inputs, [], fused=fused, eager=example.eager)


MATRIX = {"R": 4096, "C": 1024}
MAMBA = {"B": 2, "T": 512, "D": 384, "N": 16}

WORKLOADS = [
    Workload("snake-train", Size("snake", **MATRIX), True, peers=("eager", "compiled"), targets={"fastest": 1.3}),
    Workload("lif-train", Size("lif", T=500, B=16, C=256), True, targets={"eager": 15}),
    Workload("selective-scan-train", Size("selective_scan", **MAMBA), True, targets={"eager": 10}),
    *(
        Workload(f"example-narrow-{width}-{'train' if train else 'infer'}", Size("snake", R=2**20, C=width), train)
        for width in (1, 3)
        for train in (True, False)
    ),
    Workload("example-kernel_density", Size("kernel_density", I=2048, J=2048), True),
    Workload("example-biquad", Size("biquad", B=8, T=2000, C=2), True),
    *(
        Workload(f"example-{file}", Size(file, **MATRIX), True)
        for file in ("huber_loss", "pinn", "softplus", "rms_norm", "swiglu")
    ),
    *(Workload(f"example-{file}", Size(file, **MATRIX), False) for file in ("concat", "sgd_step")),
    Workload("example-run_lengths", Size("run_lengths", N=2**20), False),
]

GROWTH = [
    (Size("selective_scan", B=1, T=steps, D=64, N=16), Size("selective_scan", B=1, T=10 * steps, D=64, N=16))
    for steps in (100, 1000)
]


def random_shape(rng: random.Random) -> Size:
    width = rng.choice([1, 2, 3, 5, 16, 17, 50, 100, 384, 1000, 4096])
    rows = max(rng.choice([2**14, 2**17, 2**20]) // width, 1)
    return Size(rng.choice(["snake", "huber_loss"]), R=rows, C=width)

"""The operators of examples/fuse, beside their own functions in eager and compiled torch.

`python -m benchmarks.fuse` prints the peak memory of the two that run over all pairs of 100,000 points.
"""

import argparse
import functools
import importlib
import importlib.util
import random
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from benchmarks.harness.memory import MIB
from benchmarks.harness.workload import Problem, Setting, Workload
from fusedops.meta.shapes import linear_form

JAX, BUILT_IN = "jax", "built-in"


def _weight(x: Tensor) -> Tensor:
    return x / min(x.shape) ** 0.5 if x.numel() else x


def _unit_rows(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1)


# For each example: the inputs that are not standard normal, as functions of one that is.
EXAMPLES: dict[str, dict[str, Callable[[Tensor], Tensor]]] = {
    "layer_norm": {},
    "rope": {"cos": torch.cos, "sin": torch.sin},
    "kl_divergence": {},
    "gaussian": {},
    "sinkhorn": {},
    "slstm": {"r": lambda x: _weight(x) / 2},
    "delta_rule": {"q": _unit_rows, "k": _unit_rows, "beta": torch.sigmoid},
    "crf": {},
    "lstm": {"w_ih": _weight, "w_hh": _weight, "h0": torch.tanh},
    "focal_loss": {"targets": lambda x: (x > 1).to(x.dtype)},
    "chamfer": {},
    "wkv": {},
    "peephole_lstm": {"weight": _weight, "peepholes": lambda x: x / 4},
}
# What training does not change.
CONSTANTS = {"rope": ("cos", "sin"), "kl_divergence": ("teacher",), "focal_loss": ("targets",)}


def example(name: str) -> Any:
    return getattr(importlib.import_module(f"examples.fuse.{name}"), name)


def function_of(op: Any) -> Callable[..., Any]:
    """What the author wrote."""
    return op._operator.kernel.formula.function.function


def inputs_for(name: str, sizes: dict[str, int]) -> dict[str, Tensor]:
    """Random ones, in the declared shapes. The size `R` stands for `...`."""
    inputs = {}
    for slot in example(name).meta.inputs:
        shape = [linear_form(dim, sizes)[0] for dim in slot.shape.dims]
        if slot.shape.ellipsis_at is not None:
            shape.insert(slot.shape.ellipsis_at, sizes["R"])
        inputs[slot.name] = EXAMPLES[name].get(slot.name, torch.clone)(torch.randn(shape))
    return inputs


def _first_output(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def first(*inputs: Tensor) -> Tensor:
        out = function(*inputs)
        return out if isinstance(out, Tensor) else out[0]

    return first


def _built_in_lstm(inputs: Sequence[Tensor]) -> Callable[..., Tensor]:
    x, h0, *_, bias = inputs
    layer = fusedops.nn.LSTM(x.shape[-1], h0.shape[-1], device="meta")
    zeros = torch.zeros_like(bias)

    def run(x: Tensor, h0: Tensor, c0: Tensor, w_ih: Tensor, w_hh: Tensor, bias: Tensor) -> Tensor:
        weights = {"weight_ih_l0": w_ih, "weight_hh_l0": w_hh, "bias_ih_l0": bias, "bias_hh_l0": zeros}
        return torch.func.functional_call(layer, weights, (x, (h0[None], c0[None])))[0]

    return run


class Size:
    def __init__(self, name: str, *, products: float = 0, **sizes: int) -> None:
        self.name = name
        self.sizes = sizes
        self.products = products

    def __str__(self) -> str:
        return f"{self.name}, " + ", ".join(f"{name} {size}" for name, size in self.sizes.items())

    def flops(self) -> float:
        return self.products

    def build(self, setting: Setting) -> Problem:
        op, constants = example(self.name), CONSTANTS.get(self.name, ())
        inputs = [
            x.to(setting.device, setting.dtype).requires_grad_(setting.train and name not in constants)
            for name, x in inputs_for(self.name, self.sizes).items()
        ]
        others = {BUILT_IN: _built_in_lstm(inputs)} if self.name == "lstm" else {}
        on_jax = self.name in ("slstm", "delta_rule", "crf") and setting.dtype == torch.float32
        if on_jax and importlib.util.find_spec("jax"):
            others[JAX] = functools.partial(_call_jax, self.name)
        return Problem(inputs, [], fused=_first_output(op), eager=_first_output(function_of(op)), others=others)


def _call_jax(name: str, *inputs: Tensor) -> Tensor:
    from benchmarks._jax_scans import call  # only the rows that race jax import it

    return call(name, *inputs)


def _train(size: Size, peers: Sequence[str], **targets: float) -> Workload:
    return Workload(f"fuse-{size.name}", size, True, peers, targets or {"fastest": 1})


TORCH, LOOP = ("eager", "compiled"), ("eager", JAX)
POINTS = {"I": 4096, "J": 4096, "D": 3}
LSTM = {"T": 100, "B": 32, "D": 256, "H": 256, "products": 2 * 100 * 32 * 512 * 1024}

WORKLOADS = [
    _train(Size("layer_norm", R=4096, C=1024), TORCH, fastest=1.2),
    _train(Size("rope", R=64, T=512, D=32), TORCH),
    _train(Size("kl_divergence", N=256, V=32000), TORCH, fastest=1.3),
    _train(Size("gaussian", **POINTS, E=16), TORCH, fastest=5),
    _train(Size("sinkhorn", **POINTS), TORCH, fastest=5),
    _train(Size("slstm", T=256, B=16, H=128, products=2 * 256 * 16 * 128 * 512), LOOP, eager=6),
    _train(Size("delta_rule", T=512, B=8, K=64, V=64), LOOP, eager=7),
    _train(Size("crf", T=128, B=32, K=17), LOOP, eager=8),
    _train(Size("lstm", **LSTM), ("eager", BUILT_IN), **{BUILT_IN: 0.77}),
    _train(Size("focal_loss", R=2**22), TORCH),
    _train(Size("chamfer", B=4, I=1024, J=1024, D=3), TORCH),
    _train(Size("wkv", B=4, T=256, C=512), ("eager",)),
    _train(Size("peephole_lstm", **LSTM), ("eager",)),
]

GROWTH = [
    (Size("delta_rule", T=100, B=4, K=32, V=32), Size("delta_rule", T=1000, B=4, K=32, V=32)),
    (Size("gaussian", I=1000, J=1000, D=3, E=4), Size("gaussian", I=1000, J=10000, D=3, E=4)),
]


def random_shape(rng: random.Random) -> Size:
    width = rng.choice([3, 16, 17, 50, 100, 384, 1000])
    rows = rng.choice([2**14, 2**17, 2**20]) // width
    steps, batch, state = rng.choice([10, 100]), rng.choice([1, 3, 16]), rng.choice([5, 32, 100])
    return rng.choice(
        [
            Size("layer_norm", R=rows, C=width),
            Size("kl_divergence", N=rows, V=width),
            Size("gaussian", I=min(rows, 4096), J=width, D=rng.choice([1, 3, 32]), E=rng.choice([1, 5, 64])),
            Size("slstm", T=steps, B=batch, H=state),
            Size("delta_rule", T=steps, B=batch, K=state, V=state),
            Size("crf", T=steps, B=batch, K=state),
        ]
    )


def resident_peak(function: Callable[[], object]) -> int:
    """How far a call raises the process's resident memory, whichever allocator it uses. For Linux."""

    def read(field: str) -> int:
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from now
    before = read("VmRSS")
    function()
    return read("VmHWM") - before


def train_once(name: str, **sizes: int) -> None:
    inputs = [x.requires_grad_() for x in inputs_for(name, sizes).values()]
    _first_output(example(name))(*inputs).sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=100_000)
    points = parser.parse_args().points
    for name in ("gaussian", "sinkhorn"):
        train_once(name, I=8, J=8, D=3, E=16)
        start = time.perf_counter()
        peak = resident_peak(functools.partial(train_once, name, I=points, J=points, D=3, E=16))
        seconds = time.perf_counter() - start
        print(f"{name}, {points} x {points} points: {peak / MIB:.0f} MiB with its inputs, {seconds:.1f} s")


if __name__ == "__main__":
    main()

"""The machine's large-GEMM rate, from which a workload's least possible time follows."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import fusedops
from fusedops.testing._timing import race

# Large enough to hide packing and launch costs, small enough to take tens of milliseconds.
GEMM_SIZE = {"cpu": 1536, "cuda": 8192}


@dataclass(frozen=True)
class GemmRate:
    flops_per_second: float
    source: str


@dataclass(frozen=True)
class Gemm:
    """It takes turns with each workload, since a shared machine's rate changes from one minute to the next."""

    run: Callable[[], Any]
    flops: int
    source: str


@functools.cache
def best_gemm(device: torch.device, dtype: torch.dtype, threads: int) -> Gemm:
    """The faster of torch's product and ours. Ours is a feed-forward with nothing but a relu between two products."""
    torch.set_num_threads(threads)
    size = GEMM_SIZE[device.type]
    x, first, second = torch.randn(3, size, size).div(size**0.5).to(device, dtype)
    hidden, out = torch.empty_like(x), torch.empty_like(x)
    functions = {
        "torch.mm": lambda: torch.mm(torch.mm(x, first, out=hidden), second, out=out),
        "fusedops' GEMM": lambda: fusedops.fused_feedforward(
            x, first, second, training=False, layer_norm=False, add_residual=False
        ),
    }
    for function in functions.values():
        function()
    seconds = race(functions, device=device, rounds=3, turn=0.1, label="floor")
    source = min(seconds, key=seconds.__getitem__)
    return Gemm(functions[source], 2 * 2 * size**3, source)

"""Times the steps of docs/fast_kernels.md against eager torch: python -m benchmarks.fast_kernels"""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops
from benchmarks.harness import report
from benchmarks.harness.measure import progress, race

EXAMPLES = Path(__file__).resolve().parent.parent / "examples" / "fast_kernels"


def compare(title: str, contenders: dict[str, Callable[..., Tensor]], *arguments: Tensor) -> None:
    for function in contenders.values():
        torch.testing.assert_close(function(*arguments), contenders["eager"](*arguments), rtol=1e-4, atol=1e-5)
    calls = {name: functools.partial(function, *arguments) for name, function in contenders.items()}
    seconds = race(calls, rounds=9, label=title)
    progress("")
    print(title)
    for name, took in seconds.items():
        print(f"  {name:14}{took * 1e3:8.2f} ms{seconds['eager'] / took:7.2f}x", flush=True)


def main() -> None:
    print(report.hardware("cpu"), end="\n\n", flush=True)
    ops = fusedops.load("fast_kernels", [EXAMPLES / name for name in ("softmax.cpp", "softmax.cu", "linear_silu.cpp")])
    steps = {name: getattr(ops, name) for name in ("with_scalars", "with_threads", "with_vectors", "softmax")}
    for rows in (512, 16384):
        compare(f"softmax, {rows} x 1000", {"eager": lambda x: x.softmax(-1), **steps}, torch.randn(rows, 1000))
    layer = {"eager": lambda *arguments: F.silu(F.linear(*arguments)), "linear_silu": ops.linear_silu}
    arguments = torch.randn(4096, 256), torch.randn(1024, 256) / 16, torch.randn(1024)
    compare("linear and silu, 4096 rows, 256 -> 1024", layer, *arguments)


if __name__ == "__main__":
    main()

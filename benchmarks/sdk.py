"""Measures the SDK beside torch's own ways to add an operator: python -m benchmarks.sdk [MEASURE ...]"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import cpp_extension

import fusedops
from benchmarks.harness import report
from fusedops.ops import _sources
from fusedops.testing._timing import median_ratio, progress, take_turns

BUILD_TARGET, WARM_LOAD_TARGET, LINES_TARGET, FIRST_USE_TARGET = 6, 0.05, 6, 30
# For no grad, with grad, and with the backward: the most times torch's own op, and the least speed-up over custom_op.
CALL_TARGETS, CUSTOM_OP_TARGETS = (3.5, 5, 2.2), (1.5, 1.5, 1.0)
# Reading the clock takes a tenth of torch's own call, so each timing holds this many.
CALLS = 100

# Every contender compiles these same kernels, with its own Tensor and empty_like.
KERNELS = """
Tensor swish(const Tensor& x, double beta) {
  Tensor out = empty_like(x);
  const float* xs = x.const_data_ptr<float>();
  float* outs = out.mutable_data_ptr<float>();
  for (int64_t i = 0, count = x.numel(); i < count; ++i) {
    outs[i] = xs[i] / (1 + std::exp(-beta * xs[i]));
  }
  return out;
}

Tensor swish_grad(const Tensor& x, const Tensor& grad_out, double beta) {
  Tensor grad_x = empty_like(x);
  const float* xs = x.const_data_ptr<float>();
  const float* grad_outs = grad_out.const_data_ptr<float>();
  float* grad_xs = grad_x.mutable_data_ptr<float>();
  for (int64_t i = 0, count = x.numel(); i < count; ++i) {
    const float sigmoid = 1 / (1 + std::exp(-beta * xs[i]));
    grad_xs[i] = grad_outs[i] * sigmoid * (1 + beta * xs[i] * (1 - sigmoid));
  }
  return grad_x;
}
"""
PLUGIN = f"""#include <fusedops/extension.h>
using fusedops::Grad, fusedops::Tensor;
{KERNELS}
FUSEDOPS_OP(swish).Inputs({{"x"}}).Outputs({{"out"}}).Attrs({{"beta: double = 1.5"}}).Cpu<swish>();
FUSEDOPS_GRAD_OP(swish).Inputs({{"x", Grad("out")}}).Outputs({{Grad("x")}}).Attrs({{"beta: double"}}).Cpu<swish_grad>();
"""
EXTENSION = f"""#include <torch/extension.h>
using at::Tensor;
{KERNELS}
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {{
  module.def("swish", &swish);
  module.def("swish_grad", &swish_grad);
}}
"""
FIRST_USE = """
import sys, time
from fusedops.build import backends
from fusedops.ops import _builtin, _sources
start = time.perf_counter()
_builtin.library_path(sys.argv[1], backends.default_backend("cpu"))
print(time.perf_counter() - start)
"""
FIRST_STEP = """
import time, torch, transformers, fusedops
model = transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=2)).train()
tokens = torch.randint(1000, (2, 128))
start = time.perf_counter()
fusedops.patch(model)
model(tokens, labels=tokens).loss.backward()
print(time.perf_counter() - start)
"""


def show(measure: str, figures: str, target: str, met: bool) -> None:
    progress("")
    print(f"{measure:26}{figures}; target {target}: {'met' if met else 'MISSED'}", flush=True)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def load_plugin() -> Any:
    return fusedops.load_inline("swish_benchmark", PLUGIN)


def load_extension(folder: str | None = None) -> Any:
    source = fusedops.build.cache.store_source("swish_extension", ".cpp", EXTENSION)
    return cpp_extension.load("swish_extension", [str(source)], extra_cflags=["-O3"], build_directory=folder)


def measure_build() -> None:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, FUSEDOPS_CACHE_DIR=cache):
        os.environ["CCACHE_DISABLE"] = "1"
        progress("building with fusedops.load")
        ours = seconds(load_plugin)
        progress("building with cpp_extension.load")
        theirs = seconds(lambda: load_extension(cache))
        figures = f"{ours:.1f} s, torch/extension.h {theirs:.1f} s: {theirs / ours:.1f}x"
        show("cold build", figures, f"{BUILD_TARGET}x", theirs / ours >= BUILD_TARGET)

        # In a new process, where the library has still to be opened and registered.
        script = "from benchmarks.sdk import *; print(seconds(load_plugin))"
        warm = float(subprocess.check_output([sys.executable, "-c", script]))
        show("warm load", f"{warm * 1e3:.0f} ms", f"{WARM_LOAD_TARGET * 1e3:.0f} ms", warm <= WARM_LOAD_TARGET)
    lines = len([line for line in PLUGIN.replace(KERNELS, "").splitlines() if line]) + 1
    show("lines beside the kernels", f"{lines}, the call of load included", str(LINES_TARGET), lines <= LINES_TARGET)


def as_custom_op(extension: Any) -> Callable[..., Tensor]:
    @torch.library.custom_op("swish_peer::swish", mutates_args=())
    def swish(x: Tensor, beta: float) -> Tensor:
        return extension.swish(x.contiguous(), beta)

    @torch.library.custom_op("swish_peer::swish_grad", mutates_args=())
    def swish_grad(x: Tensor, grad_out: Tensor, beta: float) -> Tensor:
        return extension.swish_grad(x.contiguous(), grad_out.contiguous(), beta)

    def setup_context(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.beta = inputs[1]

    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        return swish_grad(*ctx.saved_tensors, grad_out, ctx.beta), None

    swish.register_autograd(backward, setup_context=setup_context)
    return swish


def tiny_calls(op: Callable[..., Tensor]) -> dict[str, Callable[[], Any]]:
    x, upstream = torch.linspace(-1, 1, 16).view(2, 8).unbind()
    leaf = x.clone().requires_grad_()

    def forward(x: Tensor) -> Tensor:
        for _ in range(CALLS):
            out = op(x, 2.0)
        return out

    def backward() -> Tensor:
        for _ in range(CALLS):
            (gradient,) = torch.autograd.grad(op(leaf, 2.0), leaf, upstream)
        return gradient

    return {
        "tiny call, no grad": lambda: forward(x),
        "tiny call, with grad": lambda: forward(leaf),
        "tiny call and backward": backward,
    }


def race_calls(name: str, peer: Callable[..., Tensor]) -> Iterator[tuple[str, str, float]]:
    """For each kind of call: its name, both times as text, and the plugin's time over the peer's."""
    ours, theirs = tiny_calls(load_plugin().swish), tiny_calls(peer)
    for measure in ours:
        times = take_turns({"fusedops": ours[measure], name: theirs[measure]}, rounds=25, turn=0.03, label=measure)
        mine, other = (statistics.median(each) / CALLS * 1e6 for each in times.values())
        yield measure, f"{mine:.1f} us, {name} {other:.1f} us", median_ratio(*times.values())


def measure_calls() -> None:
    # F.leaky_relu without its Python wrapper, which would flatter the plugin.
    races = race_calls("leaky_relu", torch._C._nn.leaky_relu)
    for (measure, figures, cost), target in zip(races, CALL_TARGETS, strict=True):
        show(measure, f"{figures}: {cost:.2f} times as long", f"{target} times", cost <= target)


def measure_custom_op() -> None:
    progress("building")
    peer = as_custom_op(load_extension())
    torch.testing.assert_close(*([call() for call in tiny_calls(op).values()] for op in (load_plugin().swish, peer)))
    for (measure, figures, cost), target in zip(race_calls("custom_op", peer), CUSTOM_OP_TARGETS, strict=True):
        show(measure, f"{figures}: {1 / cost:.2f}x", f"{target}x", 1 / cost >= target)


def from_empty_cache(script: str, *arguments: str) -> tuple[float, list[str]]:
    """The seconds that `script` prints, and the operators that it compiled."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"FUSEDOPS_CACHE_DIR": cache, "CCACHE_DISABLE": "1"}
        command = [sys.executable, "-c", script, *arguments]
        run = subprocess.run(command, env=environment, capture_output=True, check=True, text=True)
    return float(run.stdout), re.findall(r"compiling (\w+) for", run.stderr)


def measure_first_step() -> None:
    progress("building what a patched BERT calls")
    took, operators = from_empty_cache(FIRST_STEP)
    progress("")
    print(f"{'first step, patched BERT':26}{took:.1f} s, compiling {', '.join(operators)}", flush=True)


def measure_first_use() -> None:
    for name in _sources.operator_names():
        progress(f"building {name}")
        took, _ = from_empty_cache(FIRST_USE, name)
        show(f"first use: {name}", f"{took:.1f} s", f"{FIRST_USE_TARGET} s", took <= FIRST_USE_TARGET)


MEASURES = {
    "build": measure_build,
    "call": measure_calls,
    "custom-op": measure_custom_op,
    "first-use": measure_first_use,
    "first-step": measure_first_step,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sdk", description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"some of: {' '.join(MEASURES)} (default: all)")
    chosen = parser.parse_args().measures or MEASURES
    if unknown := [name for name in chosen if name not in MEASURES]:
        parser.error(f"unknown measure {unknown[0]!r}; the measures are {', '.join(MEASURES)}")
    print(report.hardware("cpu"), end="\n\n", flush=True)
    for name in chosen:
        MEASURES[name]()


if __name__ == "__main__":
    main()

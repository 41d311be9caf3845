"""The plugins that the SDK's tests share. Each is built once, in the ordinary cache, and unoptimised to save time."""

import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

import fusedops

PLUGINS = Path(__file__).parent / "plugins"
ROOT = Path(__file__).parent.parent.parent
QUICK = ["-O0"]
TIMEOUT = 900


def load_plugin(name, **options):
    return fusedops.load(f"fusedops_{name}", [PLUGINS / f"{name}.cpp"], extra_cflags=QUICK, **options)


@functools.cache
def features():
    ops = load_plugin("features")
    for op in (ops.by_rule, ops.kernel_and_rule):
        op.set_grad(lambda x, grad_out: 3 * x * x * grad_out)

    @ops.products_by_rule.set_grad
    def products_grad(xs, weights, grad_outs):
        if weights is None:
            return [2 * grad for grad in grad_outs], None
        return tuple([a * grad for a, grad in zip(side, grad_outs, strict=True)] for side in (weights, xs))

    ops.add.set_grad(fusedops.composite.add_grad)
    ops.add.set_infer(lambda x, y: x.new_empty(torch.broadcast_shapes(x.shape, y.shape)))
    return ops


def formulas():
    """Each call gives the ops their formulas afresh, so a test may replace one."""
    ops = _formulas_plugin()
    for name in ("no_grad_kernel", "grad_kernel", "double_grad_kernel", "cuda_grad_kernel", "with_rule", "cuda_only"):
        getattr(ops, name).set_formula(lambda x: x**3)
    ops.with_rule.set_grad(lambda grad_out: 7 * grad_out)
    ops.in_place_.set_formula(lambda x: x.pow_(3))
    ops.head.set_formula(lambda count, x: x[:count])
    ops.powers.set_formula(lambda xs, y: ([x**3 for x in xs], None if y is None else y * y))
    return ops


@functools.cache
def _formulas_plugin():
    return load_plugin("formulas")


def randn(*shape, grad=False):
    return torch.randn(shape, dtype=torch.float64, requires_grad=grad)


def start_python(*arguments, **options):
    """A new interpreter that can import fusedops and the tests, with its two outputs joined."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def wait_until(condition, process=None):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def finish(process):
    output, _ = process.communicate(timeout=TIMEOUT)
    assert process.returncode == 0, output
    return output

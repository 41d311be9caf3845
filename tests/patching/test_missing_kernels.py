"""Where the kernels are turned off, cannot be built or are slower, a patched model runs its original code."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops
from fusedops.ops import _builtin
from fusedops.patching import registering
from fusedops.policy import devices
from tests.contract.checks import assert_same
from tests.nn.checks import HEADS, HIDDEN, WIDTH, patched_copy, results
from tests.patching import models


class RecordOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


def ops_of(module, inputs):
    with RecordOps() as record:
        module(**inputs)
    return record.ops


@pytest.fixture
def use_formula(monkeypatch):
    monkeypatch.setattr("fusedops.runtime.calling.formula.formula_devices", ("cpu",))
    return "FUSEDOPS_USE_FORMULA turns the kernels for cpu off"


@pytest.fixture
def failed_build(monkeypatch):
    attempts = []

    def provide(builtin, device_type):
        attempts.append(builtin.name)
        raise fusedops.BuildError("the compiler failed\nwith many lines")

    monkeypatch.setattr(_builtin._Builtin, "provide", provide)
    monkeypatch.setattr(devices, "_failures", {})
    monkeypatch.setattr(registering, "_registered", {})  # with the verdicts of their trials
    yield "the kernels cannot be built: the compiler failed"
    assert len(attempts) == len(set(attempts)) > 0


causes = pytest.mark.parametrize("cause", ["use_formula", "failed_build"])


@causes
@pytest.mark.parametrize("name", ["bert", "gpt2", *models.OTHERS])
def test_the_very_ops_of_the_stock_model_run(name, cause, request):
    model, reason = models.build(name), request.getfixturevalue(cause)
    patched = patched_copy(model.stock)
    with pytest.warns(UserWarning, match=f"runs unfused, because {reason}$"):
        assert ops_of(patched, model.inputs) == ops_of(model.stock, model.inputs)
    report = fusedops.patch(patched)
    assert not report.fused and {each.removeprefix("in its last call, ") for each in report.skipped.values()} == {
        reason
    }


@causes
def test_torchs_layer_keeps_its_fast_path(cause, request):
    stock = nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, batch_first=True).eval()
    with torch.no_grad(), pytest.warns(UserWarning, match=request.getfixturevalue(cause)):
        ops = ops_of(patched_copy(stock), {"src": torch.randn(3, 5, WIDTH)})
    assert ops == [torch.ops.aten._transformer_encoder_layer_fwd.default]


@causes
@pytest.mark.parametrize("name", ["bert", "transformer", "gru"])
def test_compiling_runs_the_original_code_too(name, cause, request):
    model, reason = models.build(name), request.getfixturevalue(cause)
    torch.compiler.reset()
    compiled = torch.compile(patched_copy(model.stock), backend="eager", fullgraph=name != "gru")
    with pytest.warns(UserWarning, match=reason):
        assert_same(results(compiled, **model.inputs), results(model.stock, **model.inputs))


def test_our_gru_runs_torchs_and_not_the_formula(use_formula):
    inputs = {"input": torch.randn(100, 2, 3)}
    with pytest.warns(UserWarning, match=use_formula):
        assert ops_of(fusedops.nn.GRU(3, 4), inputs) == ops_of(nn.GRU(3, 4), inputs)


def test_a_machine_with_no_compiler(tmp_path):
    script = """
import copy, pytest, torch, fusedops
stock, x = torch.nn.GRU(3, 4), torch.randn(5, 3)
patched = copy.deepcopy(stock)
assert "the C++ compiler `no-such-c++` was not found" in fusedops.patch(patched).skipped[""]
with pytest.warns(UserWarning, match="the kernels cannot be built"):
    assert torch.equal(patched(x)[0], stock(x)[0])
with pytest.raises(fusedops.BuildError, match="was not found"):
    fusedops.nn.GRU(3, 4)(x)
"""
    environment = os.environ | {"CXX": "no-such-c++", "FUSEDOPS_CACHE_DIR": str(tmp_path)}
    no_wheel = f"import pathlib, fusedops.ops._sources as s; s.PREBUILT = pathlib.Path({str(tmp_path)!r})"
    command = [sys.executable, "-c", no_wheel + script]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=600)

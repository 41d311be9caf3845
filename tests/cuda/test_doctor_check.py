"""`python -m fusedops doctor --check`."""

import re

import pytest
import torch

from fusedops.build import BuildError
from fusedops.cli import check
from fusedops.ops import _builtin
from tests.contract.case import all_cases

CASE_NAMES = sorted(case.name for case in all_cases())


def test_right_kernels_pass(backend, capsys):
    assert check.run(timed=False)
    lines = capsys.readouterr().out.splitlines()
    for op in CASE_NAMES:
        assert any(line.startswith(f"{backend.tensor_device}") and f" {op}," in line for line in lines)
    assert all(line.endswith(": ok") for line in lines)


def test_each_op_is_timed_against_torch(capsys):
    assert check.run()
    timed = re.findall(r"^cpu: (\w+), .* trains in [\d.]+ ms, [\d.]+x the speed", capsys.readouterr().out, re.M)
    assert sorted(timed) == CASE_NAMES


@pytest.fixture
def one_trial(monkeypatch):
    trial = next(trial for trial in check.small_trials() if trial.op == "gru")
    monkeypatch.setattr(check, "small_trials", lambda *_: [trial])


@pytest.mark.parametrize("factor", [1.0001, float("nan")])
def test_one_wrong_gradient_is_named(one_trial, monkeypatch, capsys, factor):
    kernel = torch.ops.fusedops.gru

    def spoiled(h0, **arguments):
        h0.register_hook(lambda grad: grad * factor)
        return kernel(h0=h0, **arguments)

    monkeypatch.setattr(torch.ops.fusedops, "gru", spoiled)
    assert not check.run()
    out = capsys.readouterr().out
    assert "torch.float32: the gradient of h0 has a relative error" in out
    assert "the output" not in out


def test_a_kernel_that_cannot_be_built_fails_with_the_reason(one_trial, monkeypatch, capsys):
    def refuse(*_):
        raise BuildError("no compiler")

    _builtin._builtins["gru"].unbind("cpu")
    monkeypatch.setattr(_builtin, "library_path", refuse)
    assert not check.run()
    assert "no compiler" in capsys.readouterr().out

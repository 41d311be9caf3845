"""What time_op runs and reports. No test holds a time to a value."""

import functools

import pytest
import torch

from fusedops import define
from fusedops.testing import _time_op, _timing, time_op
from tests.sdk.libraries import randn
from tests.sdk.python_ops import keywords, python_ops


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(_time_op, "take_turns", functools.partial(_timing.take_turns, turn=0))
    monkeypatch.setattr(_time_op, "_ROUNDS", 2)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))


def test_the_table(monkeypatch):
    def take_turns(functions, **options):
        return dict(zip(functions, ([1e-3, 2e-3, 9e-3], [2e-3, 6e-3, 45e-3], [2.0, 2.0, 2.0]), strict=True))

    monkeypatch.setattr(_time_op, "take_turns", take_turns)
    op = define("fusedops_python::timed", **keywords("x", "out", lambda x: x.mul(2).add_(1)))
    op.set_formula(lambda x: x * 2 + 1)
    timings = time_op(op, torch.zeros(2**18))
    assert [line.split() for line in str(timings).splitlines()[:3]] == [
        ["timed", "time", "op's", "speed-up", "peak", "memory"],
        ["forward", "op", "2", "ms", "1", "MiB"],
        ["eager", "6", "ms", "3.00x", "2", "MiB"],
    ]
    assert timings.speedup["forward and backward"] == pytest.approx({"op": 1, "eager": 3, "compiled": 1000})


def test_only_the_gradients_that_are_required_are_taken():
    asked = set()

    def grad(x, y, grad_out, needs):
        asked.add(needs)
        return grad_out * y, grad_out * x

    backward = keywords("x; y; Grad(out)", "Grad(x); Grad(y)", grad)
    op = define("fusedops_python::timed", **keywords("x; y", "out", torch.mul, grad=backward))
    for required, needs in [(True, (False, True)), (False, (True, True))]:
        asked.clear()
        time_op(op, randn(2), randn(2, grad=required), reference=torch.mul, with_compiled=False)
        assert asked == {needs}


def test_an_op_with_no_backward_has_one_pass():
    op = define("fusedops_python::timed", **keywords("x", "out", torch.neg))
    seconds = time_op(op, randn(2), reference=torch.neg, with_compiled=False).seconds
    assert {step: list(times) for step, times in seconds.items()} == {"forward": ["op", "eager"]}


def test_an_in_place_op_leaves_the_arguments_alone():
    x = torch.full((2,), 0.5)
    assert "forward and backward" in time_op(python_ops().cube_, x, reference=lambda x: x.pow_(3)).seconds
    assert x.tolist() == [0.5, 0.5]


def test_it_needs_a_reference_that_agrees():
    with pytest.raises(TypeError, match="cube has no formula"):
        time_op(python_ops().cube, randn(2))
    with pytest.raises(AssertionError, match="`out` differs from the reference"):
        time_op(python_ops().cube, randn(2), reference=torch.square)

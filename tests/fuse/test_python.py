"""Ordinary Python gives the same in a traced function as in a real call, or else an error."""

import functools
import numbers
import types
from unittest import mock

import pytest
import torch

import fusedops
from fusedops.fusing import compile_function
from fusedops.runtime.calling import formula
from tests.fuse.comparing import compare

pytestmark = pytest.mark.usefixtures("unoptimised")


def test_types_are_those_of_a_real_call():
    helpers = {}
    exec("def types_of(*values): return [type(value) for value in values]", helpers)
    seen = []

    @functools.singledispatch
    def is_float(value):
        return False

    is_float.register(float, lambda value: True)

    def function(x, *, eps: float = 0.5, count: int = 2):
        seen.append([type(eps) is float, isinstance(count, numbers.Integral), is_float(eps), isinstance(float, type)])
        seen[-1] += [isinstance(x.shape, torch.Size), type(x.new_ones(2).shape)]
        seen[-1] += helpers["types_of"](x, x.shape, eps, count, x.shape[-1] / 2, count > 1, "text")
        return -x

    function(torch.ones(2, 3))
    compile_function("x: [..., N] -> [..., N]", function)
    assert seen == [seen[0]] * 3
    assert "type" not in helpers and "type" not in globals()


def test_numbers_casts_and_slices():
    @fusedops.fuse("x: [N], n: int64[N] -> [N], [N], [N], int64[N], int64[], [N], [], []")
    def mixed(x, n, *, k: int = 2, tenth: float = 0.1):
        with torch.no_grad():
            same, stacked = x.to(x.dtype), fusedops.scan(lambda carry, x_t: (carry, x_t), x[0], x)[1]
        matches = (x.float() == 0.1).to(x.dtype) + (x.float() <= tenth) + (x.float() == torch.tensor(0.1)) * x
        matches = matches + (torch.arange(x.shape[0]) / 10 == 0.1)
        start = torch.zeros((), dtype=torch.int32)
        total = fusedops.scan(lambda total, n_t: (total * 2 + n_t, None), start, n)[0]
        return (
            *(x * (1 // tenth + 1 % tenth), matches, x * torch.tensor(0.1), (n // 2**k).long(), total),
            *(same * 2 + stacked, x[: x.shape[0] - k].sum(), x[-k:].sum()),
        )

    inputs = [torch.tensor([0.1, 0.7, -2], dtype=torch.float64), torch.tensor([2**40 + 13, -(2**33) - 1, 5])]
    for k in (1, 3):
        compare(mixed, inputs, k=k)
    with pytest.raises(RuntimeError, match="counts from the end"):
        mixed(*inputs, k=0)  # x[-0:] is all of x


def test_a_refusal_that_the_function_catches_still_counts():
    def function(x, *, eps: float = 0.5):
        try:
            return x + float(eps)
        except:  # noqa: E722
            return x

    with pytest.raises(fusedops.DeclarationError, match="has no value"):
        compile_function("x: [N] -> [N]", function)


def test_a_step_that_counts_in_python_is_refused():
    def function(x):
        count = 0

        def step(h, x_t):
            nonlocal count
            count += 1
            return h + x_t if count > 5 else h, h

        return fusedops.scan(step, x[0], x)[1]

    with pytest.raises(fusedops.DeclarationError, match="keep what changes in the carry"):
        compile_function("x: [N] -> [N]", function)


def test_a_scan_of_no_steps_keeps_the_dtypes_of_its_xs():
    last, ys = fusedops.scan(lambda h, mask: (h, h.masked_fill(mask, 0)), torch.ones(3), torch.ones(0, 3).bool())
    assert last.tolist() == [1, 1, 1] and ys.shape == (0, 3)


def test_no_derivative_comes_from_a_function_whose_numbers_have_changed():
    settings, power, label = types.SimpleNamespace(scale=2.0), 3, "first"

    def scaled(x):
        return x * settings.scale

    op = fusedops.fuse("x: [N] -> [N]")(lambda x: scaled(x**power) if label else x)
    x = torch.ones(1, requires_grad=True)

    def forward():
        return torch.func.jvp(op, (x,), (x,))[1].item()

    def second():
        return torch.autograd.grad(torch.autograd.grad(op(x), x, create_graph=True), x)[0].item()

    for derivative, expected in ((forward, 6), (second, 12)):
        label += " and more"  # which leaves the maths as it is
        settings.scale, power = 2.0, 3
        assert derivative() == expected
        for settings.scale, power in ((5.0, 3), (2.0, 4)):  # noqa: B007
            assert op(x).item() == 2
            with pytest.raises(RuntimeError, match="has changed since"):
                derivative()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_dtypes_limits_are_its_own(dtype):
    def limited(x):
        return x.nan_to_num(), x.masked_fill(x < 0, torch.finfo(x.dtype).min)

    op = fusedops.fuse("x: [N] -> [N], [N]")(limited)
    x = torch.tensor([-torch.inf, -2, 0.5, torch.inf, torch.nan], dtype=dtype)
    exactly = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    exactly(op(x), limited(x))
    with mock.patch.object(formula, "formula_devices", {"cpu"}):
        exactly(op(x), limited(x))

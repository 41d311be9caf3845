import contextlib

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.contract.case import convert, floats
from tests.contract.checks import (
    DTYPES,
    LARGE,
    MEDIUM,
    assert_as_accurate_as_torch,
    assert_identical,
    gradients,
    results,
)
from tests.golden_files import TOLERANCE, load_golden
from tests.op_calls import RecordCalls, profiled_calls


@pytest.mark.parametrize("path", ["eager", "dispatcher"])
def test_golden_file(case, golden_path, path, device):
    """A plain eager call skips a trip through the dispatcher, which any mode makes it take."""
    golden = load_golden(golden_path)
    inputs = convert(golden.inputs, device)
    with profiled_calls() as calls, RecordCalls() if path == "dispatcher" else contextlib.nullcontext():
        out = case.function(**case.from_golden(inputs | golden.attrs))
        grads = gradients(out, inputs, golden.grad_out.to(device))
    assert {"grad" in call.name for call in calls} == {False, True}, "a kernel must run in each direction"
    # The short path enters the autograd Function before the op, and the long one from inside it.
    assert (calls[0].cpu_parent is not None) == (path == "eager")
    torch.testing.assert_close(out.cpu(), golden.out, **TOLERANCE)
    torch.testing.assert_close({name: grads[name].cpu() for name in golden.grads}, golden.grads, **TOLERANCE)


@pytest.mark.parametrize(("dtype", "examples"), [("float64", 20), ("float32", 15), ("bfloat16", 10)])
def test_sizes_across_tile_boundaries(case, dtype, examples, device):
    @seed(3)  # or any edit of this function would bring other sizes
    @settings(max_examples=examples)
    @given(case.sizes, st.booleans())
    def check(sizes, inference):
        arguments = case.arguments(device, DTYPES[dtype], **sizes)
        assert_as_accurate_as_torch(case, arguments)
        if inference:
            with torch.no_grad():
                out = case.function(**arguments)
            expected = case.function(**arguments).detach()
            slack = 32 * torch.finfo(out.dtype).eps * (expected.abs().max().item() if out.numel() else 0)
            torch.testing.assert_close(out, expected, atol=slack, rtol=0)

    check()


@pytest.mark.parametrize("dtype", DTYPES)
def test_error_is_at_most_twice_that_of_torch(case, variant, dtype, device):
    assert_as_accurate_as_torch(case, case.arguments(device, DTYPES[dtype], **MEDIUM | variant))


def test_long_sums_are_not_kept_in_16_bits(case, device):
    """With equal rows and equal upstream gradients, a bfloat16 running sum would stop growing after 256 terms."""
    arguments = case.arguments(device, torch.bfloat16, batch=300, length=4, width=8)
    data = arguments[case.data].detach()
    arguments[case.data] = data.flatten(0, -2)[0].expand_as(data).clone().requires_grad_()
    exact_arguments = convert(arguments, dtype=torch.float64)
    exact_out = case.reference(**exact_arguments)
    row = exact_out.shape[-1:]
    grad_out = torch.linspace(-1, 2, row.numel(), device=device).bfloat16().view(row).expand_as(exact_out)
    exact = gradients(exact_out, exact_arguments, grad_out.double())
    got = gradients(case.function(**arguments), arguments, grad_out)
    largest = max(grad.norm() for grad in exact.values())
    errors = {name: ((got[name] - exact[name]).norm() / largest).item() for name in exact}
    assert max(errors.values()) < 0.03, errors


@pytest.mark.parametrize(("mean", "spread"), [(1000.0, 0.0), (1e4, 1.0)])
def test_large_inputs(case, variant, mean, spread, device):
    arguments = case.arguments(device, torch.float32, **MEDIUM | variant)
    arguments[case.data] = (arguments[case.data].detach() * spread + mean).requires_grad_()
    assert_as_accurate_as_torch(case, arguments, only=["out"])
    unfused = results(case.reference, arguments)
    for name, got in results(case.function, arguments).items():
        assert got.isfinite().all() or not unfused[name].isfinite().all(), name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_reaches_the_outputs_that_it_should(case, variant, dtype, device):
    arguments = case.arguments(device, DTYPES[dtype], **MEDIUM | variant)
    data = arguments[case.data].detach()
    data[torch.unravel_index(torch.tensor(data.numel() // 2), data.shape)] = torch.nan
    expected = case.reference(**convert(arguments, dtype=torch.float64)).isnan()
    assert expected.any() and (expected.dim() == 0 or not expected.all())
    assert_identical(case.function(**arguments).isnan(), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_same_inputs_give_the_same_bits(case, dtype, device):
    arguments = case.arguments(device, DTYPES[dtype], **LARGE) | dict(case.dropout or {})

    def run():
        torch.manual_seed(7)
        return results(case.function, arguments)

    first = run()
    # This mode also fills new tensors with NaN, which shows up any element that a kernel reads before writing.
    torch.use_deterministic_algorithms(True)
    try:
        second, third = run(), run()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_identical(third, second)
    if device.type == "cpu":
        assert_identical(second, first)
    assert all(value.isfinite().all() for value in floats(second).values())

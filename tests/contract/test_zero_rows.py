"""On the CPU, a backward pass leaves out the rows whose incoming gradient is zero."""

import dataclasses

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.contract.case import all_cases, convert, floats
from tests.contract.checks import (
    DTYPES,
    assert_as_accurate_as_torch,
    assert_same,
    gradients,
    of_tensors,
    threads,
    upstream,
    with_seeds,
)
from tests.contract.test_autograd import seeded

pytestmark = pytest.mark.cpu_kernels

# make's options that give a result for each row.
BY_ROWS = {
    "linear": {"outputs": 70},
    "feedforward": {},
    "gated_feedforward": {},
    "sdpa": {},
    "cross_entropy": {"reduction": "none"},
    "linear_cross_entropy": {"reduction": "none", "bias": True},
}
SIZES = {"batch": 3, "length": 70, "width": 72}
# From a row's position to whether it has a gradient.
PATTERNS = {
    "padded": lambda position: position % 70 < 9 + 20 * (position // 70 % 3),
    "scattered": lambda position: position % 7 == 3,
    "all_but_one": lambda position: position != 75,
    "none": lambda position: position < 0,
}


@pytest.fixture(params=[case for case in all_cases() if case.name in BY_ROWS], ids=lambda case: case.name)
def skipper(request):
    return request.param


def arguments_of(case, dtype=torch.float64, **options):
    return case.arguments("cpu", dtype, **SIZES | BY_ROWS[case.name] | options)


def live_rows(case, out, pattern):
    """A mask that broadcasts to `out`."""
    shape = out.shape if "cross_entropy" in case.name else (*out.shape[:-1], 1)
    return PATTERNS[pattern](torch.arange(torch.Size(shape).numel())).view(shape)


def masked(case, function, pattern):
    def run(**arguments):
        out = function(**arguments)
        return out * live_rows(case, out, pattern)  # half of these zeros are negative

    return run


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_gradients_are_as_accurate_as_torchs(skipper, pattern, dtype, device):
    functions = {name: masked(skipper, getattr(skipper, name), pattern) for name in ("function", "reference")}
    assert_as_accurate_as_torch(dataclasses.replace(skipper, **functions), arguments_of(skipper, DTYPES[dtype]))


@pytest.mark.parametrize("count", [1, 3])
def test_gradients_of_two_sets_of_rows_add_up(skipper, count, device):
    """With dropout, this holds only if each row keeps its own mask, here one from a seed."""
    for variant in skipper.variants.values():
        arguments = skipper.arguments(**variant | SIZES | BY_ROWS[skipper.name]) | dict(skipper.dropout or {})
        with threads(count), with_seeds():
            out = skipper.function(**arguments)
            live = live_rows(skipper, out, "padded")
            first, second, whole = (
                gradients(out, arguments, upstream(out) * mask, retain_graph=True) for mask in (live, ~live, 1)
            )
        assert_same({name: first[name] + second[name] for name in whole}, whole)


def test_each_gradient_is_right_when_it_alone_is_needed(skipper, device):
    arguments = arguments_of(skipper)
    expected = gradients(masked(skipper, skipper.reference, "padded")(**arguments), arguments)
    frozen = arguments | {name: value.detach() for name, value in floats(arguments).items()}
    for name, leaf in floats(arguments).items():
        out = masked(skipper, skipper.function, "padded")(**frozen | {name: leaf})
        assert_same(gradients(out, {name: leaf})[name] if out.requires_grad else expected[name], expected[name])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pattern", ["padded", "all_but_one"])
def test_nan_in_a_row_without_a_gradient_reaches_no_gradient(skipper, pattern, dtype, device):
    arguments = arguments_of(skipper, DTYPES[dtype])
    out = skipper.function(**arguments)
    live = live_rows(skipper, out, pattern)
    spoilt = convert(arguments)
    data = spoilt[skipper.data].detach()
    data[..., -1].masked_fill_(~live.view(data.shape[:-1]), torch.nan)
    got = gradients(skipper.function(**spoilt), spoilt, upstream(out) * live)
    assert [name for name, gradient in got.items() if not gradient.isfinite().all()] == []


@pytest.mark.parametrize(
    "value", [torch.nan, 1e-250]
)  # zero in float32, but far above the subnormals that kernels flush
def test_one_element_keeps_a_row(skipper, value, device):
    arguments = arguments_of(skipper)
    outs = skipper.function(**arguments), skipper.reference(**arguments)
    grad_out = torch.zeros_like(outs[0])
    grad_out.view(-1)[outs[0].flatten().nonzero()[-1]] = value
    got, expected = (gradients(out, arguments, grad_out)[skipper.data] for out in outs)
    assert_same(got / 1e-250, expected / 1e-250, equal_nan=True)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_zero_still_has_a_derivative(skipper, frozen):
    """The derivative of a backward pass by its incoming gradient is the Jacobian, wherever it is taken."""
    arguments = arguments_of(skipper)
    arguments |= {name: arguments[name].detach() for name in skipper.weights if frozen}

    def jacobian_product(function):
        out = function(**arguments)
        grad_out = (upstream(out) * live_rows(skipper, out, "scattered")).requires_grad_()
        grad = gradients(out, arguments, grad_out, create_graph=True)[skipper.data]
        return grad, torch.autograd.grad(grad, grad_out, upstream(grad))

    with sdpa_kernel(SDPBackend.MATH):
        assert_same(jacobian_product(skipper.function), jacobian_product(skipper.reference))


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing(skipper, reentrant):
    arguments = arguments_of(skipper) | dict(skipper.dropout or {})

    def run(wrap):
        copy = convert(arguments)
        function, tensors = of_tensors(masked(skipper, skipper.function, "padded"), copy)
        out = seeded(wrap)(function, *tensors)
        out.backward(upstream(out))
        return [tensor.grad for tensor in tensors]

    assert_same(run(lambda f, *t: checkpoint(f, *t, use_reentrant=reentrant)), run(lambda f, *t: f(*t)))


@pytest.mark.parametrize("count", [2, 64])
@pytest.mark.parametrize(
    "sizes",
    [{"width": 3, "mask": "bias"}, {"width": 40, "mask": "causal", "group": 3}, {"width": 64, "keys": 9000}],
    ids=["narrow", "groups", "teams"],
)
def test_attention_on_any_thread_count(sizes, count, device):
    (case,) = (case for case in all_cases() if case.name == "sdpa")
    arguments = case.arguments(batch=1, length=140, key_heads=1, **sizes)
    with threads(count):
        outs = (masked(case, function, "padded")(**arguments) for function in (case.function, case.reference))
        assert_same(*(gradients(out, arguments) for out in outs))


@pytest.mark.parametrize("autocast", [False, True])
def test_every_variant_with_torchs_masks(skipper, autocast, device):
    dtype = torch.float32 if autocast else torch.float64
    for variant in skipper.variants.values():
        arguments = skipper.arguments("cpu", dtype, **variant | SIZES | BY_ROWS[skipper.name])
        arguments |= dict(skipper.dropout or {})
        functions = {name: masked(skipper, getattr(skipper, name), "padded") for name in ("function", "reference")}
        assert_as_accurate_as_torch(dataclasses.replace(skipper, **functions).seeded(), arguments, autocast=autocast)

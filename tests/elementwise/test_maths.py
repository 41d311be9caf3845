"""Each function's value and derivative against torch's, at kinks, infinities and NaN too."""

import itertools
import math

import pytest
import torch


def unary(function):
    return lambda x, y: function(x)


def weighted_sum(*truths):
    return sum(2**index * truth for index, truth in enumerate(truths))


MATHS = {
    "arithmetic": lambda x, y: x / y - x * y,
    "min": torch.minimum,
    "max": torch.maximum,
    **{name: unary(getattr(torch, name)) for name in ("abs", "floor", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p")},
    "pow": torch.pow,
    "pow_plain": None,
    **{name: unary(getattr(torch, name)) for name in ("sin", "cos", "tanh", "sigmoid", "erf")},
    "normal_cdf": lambda x, y: torch.erfc(x * -math.sqrt(0.5)) / 2,
    "comparisons": lambda x, y: weighted_sum(x < y, x <= y, x > y, x >= y, x == y, x != y).to(x.dtype),
    "logic": lambda x, y: weighted_sum(x.logical_and(y), x.logical_or(y), x.logical_not()).to(x.dtype),
    "detach": lambda x, y: x * y.detach(),
    # torch's maximum of -0 and 0 is either, by version and by place in the tensor, and the root's slope has its sign.
    "sqrt_of_max": lambda x, y: (torch.maximum(x, torch.zeros_like(x)) + 0.0).sqrt(),
    "round": unary(torch.round),
    "sign": unary(torch.sign),
    "softplus": unary(torch.nn.functional.softplus),
    **dict.fromkeys(("on_attributes", "kinks_on_attributes", "libm_on_attributes")),
    # torch needs a second `where` to keep the untaken side out of the gradient.
    "where": lambda x, y: torch.where(x > 0, torch.where(x > 0, x, 1).log(), -y),
}
SPECIAL = (0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, -2.5, 1.5, 1e-6, math.inf, -math.inf, math.nan)
CASES = [(name, 0) for name in MATHS if MATHS[name]]
CASES += [("pow_plain", exponent) for exponent in (0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 1.5)]


def value_and_gradients(function, x, y):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    out = function(x, y)
    if not out.requires_grad:
        return out, torch.zeros_like(x), torch.zeros_like(y)
    return out, *torch.autograd.grad(out, (x, y), torch.ones_like(out), materialize_grads=True)


def both(ops, device, name, exponent):
    def ours(x, y):
        return ops.maths(x[None].to(device), y[None].to(device), list(MATHS).index(name), exponent)[0].cpu()

    return ours, MATHS[name] or (lambda x, y: x**exponent)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("name", "exponent"), CASES)
def test_values_and_derivatives(ops, device, name, exponent, dtype):
    special = torch.tensor(list(itertools.product(SPECIAL, repeat=2)), dtype=dtype).T
    x, y = torch.cat([special, torch.randn(2, 300, dtype=dtype) * torch.tensor([[3], [1]])], 1)
    ours, theirs = both(ops, device, name, exponent)
    eps = torch.finfo(dtype).eps
    pairs = zip(value_and_gradients(ours, x, y), value_and_gradients(theirs, x, y), strict=True)
    for order, (got, want) in enumerate(pairs):
        # These subtract numbers near 1, or square the argument of an exponential, in torch as here.
        absolute = name in ("arithmetic", "normal_cdf") or (order and name in ("tanh", "sigmoid", "expm1", "erf"))
        torch.testing.assert_close(got, want, rtol=6 * eps, atol=4 * eps * bool(absolute), equal_nan=True)


def test_second_derivatives(ops, device):
    x = torch.linspace(0.1, 1.9, 10, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(ops.every, x, check_fwd_over_rev=True, fast_mode=True)


def test_exp_overflows_and_underflows_as_torch_does(ops, device):
    x = torch.tensor([88.7, 88.8, 1e30, -86.0, -110.0, -1e30])
    torch.testing.assert_close(both(ops, device, "exp", 0)[0](x, x), x.exp(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["floor", "round"])
def test_rounding_of_large_numbers(ops, device, name):
    x = torch.tensor([2.0**23 - 0.5, 0.5 - 2.0**23, 2.0**23 + 1, -(2.0**24) - 2, 1e30, -1e-30, 0.49999997])
    ours, theirs = both(ops, device, name, 0)
    assert torch.equal(ours(x, x), theirs(x, x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_softplus_far_from_zero(ops, device, dtype):
    x = torch.tensor([-60, -20, 19.5, 20, 20.5, 100, 1000], dtype=dtype)
    ours, theirs = (value_and_gradients(each, x, x) for each in both(ops, device, "softplus", 0))
    torch.testing.assert_close(ours, theirs, rtol=6 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_clamp(ops, device, dtype):
    """The derivatives are torch 2.13's, written out because 2.16 has others at a tie and at NaN."""
    x, low, high = inputs = torch.tensor(list(itertools.product(SPECIAL, repeat=3)), dtype=dtype).T
    leaves = [each.to(device).requires_grad_() for each in inputs]
    out = ops.clip(*leaves)
    torch.testing.assert_close(out.cpu(), x.clamp(low, high), rtol=0, atol=0, equal_nan=True)
    ours = torch.stack(torch.autograd.grad(out.sum(), leaves)).cpu()
    chosen = (low <= x) & (x <= high), (x < low) & (low < high), (x > high) | (high < low)
    assert torch.equal(ours, torch.stack(chosen).to(dtype))
    (theirs,) = torch.autograd.grad(torch.clamp(*inputs.requires_grad_()).sum(), inputs)
    plain = (x != low) & (x != high) & (low != high) & ~inputs.isnan().any(0)
    assert torch.equal(ours[:, plain], theirs[:, plain])


@pytest.mark.parametrize("value", [-2.5, 0.5, 2.5, 3.5])
def test_functions_on_attributes(ops, device, value):
    x, a = torch.ones(1, dtype=torch.float64), torch.tensor([value], dtype=torch.float64)
    density = torch.distributions.Normal(0, 1).log_prob(a).exp()
    expected = {
        "on_attributes": lambda n: torch.nn.functional.softplus(a) * a.sigmoid() * n.rsqrt() * a.max(n) * a.min(n),
        "kinks_on_attributes": lambda n: a.round() * a.sign() * a.clamp(-1, 2) * a,
        "libm_on_attributes": lambda n: torch.special.ndtr(a) * density * a.exp() * n.log() * a.clamp(1, 9),
    }
    for name, function in expected.items():
        ours = both(ops, device, name, value)[0](x, x)
        torch.testing.assert_close(ours, function(x * list(MATHS).index(name)), rtol=1e-6, atol=0)


def test_a_masked_element_stays_out_of_an_infinite_gradient(ops, device):
    x = torch.tensor([-1.0, 4.0], requires_grad=True)
    both(ops, device, "max", 0)[0](x, torch.zeros(2)).sqrt().sum().backward()
    assert x.grad.tolist() == [0, 0.25]


def test_an_authors_function_may_have_the_name_of_a_provided_one(ops, device):
    assert ops.own_softplus(torch.tensor(0.5, device=device)).item() == 11.5

"""Integers stay exact, far beyond what a float or a double holds."""

import itertools

import pytest
import torch

N = 2**60 + 1
VALUES = (0, 1, -7, 2**24, 2**24 + 1, 2**31 - 1, 2**53, 2**53 + 1, -(2**53) - 1, N - 1, N, 2**63 - 1, -(2**63))
INTEGER_MATHS = {
    "arithmetic": lambda a, b: a * b - a + N,
    "truth": lambda a, b: (a < b) + 2 * (a <= b) + 4 * (a == b) + 8 * (a != N) + 16 * (a - b).logical_and(b),
    "selections": lambda a, b: torch.where(a > b, a.clamp(max=N), torch.maximum(-a, b)),
    "kinks": lambda a, b: a.abs() + b.sign() + a + b.clamp(-N, N),
    "power": lambda a, b: a * a * a,
    "quotient": lambda a, b: ((a - b).double() / 4).long(),
}


def long_integers(*shape):
    return torch.randint(-(2**62), 2**62, shape)


@pytest.mark.parametrize("name", INTEGER_MATHS)
def test_integer_maths_is_torchs(ops, device, name):
    a, b = torch.tensor(list(itertools.product(VALUES, repeat=2)), device=device).T[:, None]
    out = ops.tally(torch.ones(a.shape, device=device), a, b, which=list(INTEGER_MATHS).index(name), n=N)[0]
    assert torch.equal(out, INTEGER_MATHS[name](a, b))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "first"), [(torch.int32, 2**30), (torch.int64, 2**25), (torch.int64, 2**62)], ids=str)
def test_every_derivative_tells_neighbouring_integers_apart(ops, device, dtype, kind, first):
    a = first + torch.arange(3, dtype=kind, device=device)
    x = torch.full((3,), 3, dtype=dtype, device=device, requires_grad=True)
    out = ops.product(x, a, a[1])
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    tangent = torch.func.jvp(lambda x: ops.product(x, a, a[1]), (x,), (torch.ones_like(x),))[1]
    assert out.dtype == dtype
    assert [each.tolist() for each in (out, slope, tangent, curvature)] == [
        [-3, 9, 3],
        [-1, 6, 1],
        [-1, 6, 1],
        [0, 2, 0],
    ]


@pytest.mark.parametrize("shape", [(1, 1), (0, 3), (3, 0), (37, 5), (3, 2500)], ids=str)
def test_integer_states_and_sums(ops, device, shape):
    a, start = long_integers(*shape[::-1]).T.to(device), long_integers(shape[1]).to(device)
    _, whole_sum, _, total = ops.tally(torch.ones(shape, device=device), a, a > 0, start)
    assert torch.equal(whole_sum, a.sum())
    assert torch.equal(total, start + a.sum(0))


@pytest.mark.cpu_kernels
def test_an_integer_sum_that_threads_share(ops):
    a = long_integers(2, 100_000)
    assert torch.equal(ops.tally(torch.ones(a.shape), a, a)[1], a.sum())


def test_a_state_without_a_dtype_holds_an_integer_or_a_real(ops, device):
    a = N + torch.randint(2, (40, 3), device=device)
    x = torch.rand(a.shape, dtype=torch.float64, device=device, requires_grad=True)
    weights = [x[0]]
    for step in range(1, len(x)):
        weights.append(torch.where(a[step] == a[step - 1], weights[-1] * x[step], 0) + x[step])
    ys = ops.tally(x, a, a)[2], torch.stack(weights)
    torch.testing.assert_close(*ys)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in ys))


def test_reals_are_summed_before_they_become_integers(ops, device):
    a, b = torch.ones(2, 10, dtype=torch.int32, device=device), torch.zeros(10, dtype=torch.bool, device=device)
    assert ops.product_sum(torch.full((10,), 0.25, device=device), a, b).tolist() == [2, 2]
    assert ops.product_sum(torch.full((10,), 2**59 + 1, device=device), a, b).tolist() == [10 * 2**59 + 10] * 2

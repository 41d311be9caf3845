"""Where the function raises for some values, so does its op."""

import math

import pytest
import torch
import torch.nn.functional as F

import fusedops
from benchmarks.fuse import function_of
from tests.contract.checks import threads
from tests.fuse.comparing import compare

pytestmark = pytest.mark.usefixtures("unoptimised")


def assert_both_raise(op, message, *inputs, **attrs):
    with pytest.raises((RuntimeError, ValueError, ZeroDivisionError)):
        function_of(op)(*inputs, **attrs)
    with pytest.raises(RuntimeError, match=f"^{op.meta.name}: .*{message}"):
        op(*inputs, **attrs)


def with_element(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def test_integer_division():
    @fusedops.fuse("a: int64[I], b: int64[4, J] -> int64[I, J]")
    def divided(a, b, *, k: int = 3):
        a = a[:, None]
        return a // b[0] + a % b[1] + torch.fmod(a, b[2]) + torch.div(a, b[3], rounding_mode="trunc") + a // k

    a, b = torch.randint(-99, 99, (300,)), torch.randint(1, 9, (4, 37))
    with threads(3):
        assert torch.equal(divided(a, b), function_of(divided)(a, b))
        for row in range(4):
            assert_both_raise(divided, "divided by zero", a, with_element(b, (row, -row), 0))
        assert_both_raise(divided, "divided by zero", a, b, k=0)
    assert divided(a[:0], b * 0).shape == function_of(divided)(a[:0], b * 0).shape


def test_labels_and_probabilities():
    @fusedops.fuse("p: [..., C], soft: [..., C], labels: int64[...] -> [...]")
    def loss(p, soft, labels):
        return (F.binary_cross_entropy(p, soft, reduction="none") * F.one_hot(labels, p.shape[-1])).sum(-1)

    (p, soft), labels = torch.rand(2, 3, 7, 19), torch.randint(19, (3, 7))
    soft[0, :2] = torch.tensor([[0.0], [1.0]])
    for dtype in (torch.float64, torch.float32):
        compare(loss, [p, soft, labels], dtype)
    assert ".Batched()" in loss.source
    for label in (-1, 19):
        assert_both_raise(loss, "one_hot needs labels", p, soft, with_element(labels, (2, 6), label))
    for value in (-1e-3, 1.001, math.nan):
        assert_both_raise(loss, "its input between", with_element(p, (1, 3, 18), value), soft, labels)
        assert_both_raise(loss, "its target between", p, with_element(soft, (0, 0, 0), value).requires_grad_(), labels)


def test_a_check_of_a_scans_carry():
    @fusedops.fuse("x: [T, B, C], moves: int64[T, B] -> [B, C]")
    def walk(x, moves):
        def step(carry, xs):
            place = carry[0] + xs[1]
            return (place, torch.tanh(carry[1] + xs[0] * F.one_hot(place, x.shape[2]))), None

        first = moves.new_zeros(x.shape[1]), x.new_zeros(x.shape[1], x.shape[2])
        return fusedops.scan(step, first, (x, moves))[0][1]

    x, moves = torch.randn(6, 5, 7), torch.ones(6, 5, dtype=torch.int64)
    compare(walk, [x, moves])
    for step, move in ((0, -1), (3, 2), (5, 2)):
        assert_both_raise(walk, "one_hot needs labels", x, with_element(moves, (step, 4), move))


def test_attributes():
    @fusedops.fuse("x: [N] -> [N]")
    def chain(x, *, a: float = 2.0, k: int = 2, b: float = 2.0, c: float = 1.0, d: float = 1.0, e: float = 1.0):
        x = x * (1 / a) + 7 // k + b**-0.5
        x = F.huber_loss(x, -x, "none", c) + F.smooth_l1_loss(x, -x, reduction="none", beta=d)
        return F.hardtanh(F.celu(x, e), -9.0, e + 50)

    x = torch.randn(5)
    compare(chain, [x], a=-3.0, d=0.5)
    wrong = {"a": (0.0, "divide by zero"), "k": (0, "divide by zero"), "b": (0.0, "negative power")}
    wrong |= {"c": (0.0, "positive delta"), "d": (-1.0, "beta"), "e": (0.0, "alpha")}
    for name, (value, message) in [*wrong.items(), ("e", (-60.0, "min_val <= max_val"))]:
        assert_both_raise(chain, message, x, **{name: value})


def test_probabilities_are_judged_in_their_own_dtype():
    @fusedops.fuse("p: [N, C], scale: float64[N] -> float64[N]")
    def loss(p, scale):
        return F.binary_cross_entropy(p.sum(-1), torch.ones_like(p[:, 0]), reduction="none") * scale

    thirds, scale = torch.full((2, 3), 1 / 3), torch.ones(2, dtype=torch.float64)
    assert thirds.double().sum(-1).min() > 1
    torch.testing.assert_close(loss(thirds, scale), function_of(loss)(thirds, scale))
    inputs = (torch.rand(2, 3) / 4 + 0.05).requires_grad_(), torch.rand(2, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(
        *(torch.autograd.grad(each(*inputs).sum(), inputs) for each in (loss, function_of(loss))), rtol=1e-5, atol=1e-6
    )

"""Each of torch's functions that `fuse` knows, against torch: at ties, kinks, infinities and NaN too.

A table is one op, with an input row for each entry, so that each has a gradient of its own.
"""

import functools
import math
import re

import pytest
import torch
import torch.nn.functional as F

import fusedops
from benchmarks.fuse import function_of
from tests.fuse.comparing import results

pytestmark = pytest.mark.usefixtures("unoptimised")

POINTS = [-math.inf, -21, -3, -2.5, -1, -0.5, -0.375, 0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 6, 21, math.inf, math.nan]

METHODS = """abs neg sqrt rsqrt reciprocal square exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan
sinh cosh tanh asinh acosh atanh sigmoid erf erfc floor ceil round trunc frac sign logit deg2rad rad2deg"""
ACTIVATIONS = """relu relu6 leaky_relu elu celu selu silu mish gelu softplus logsigmoid softsign tanhshrink hardtanh
hardsigmoid hardswish softshrink hardshrink"""
ELEMENTWISE = [
    *(f"x.{name}()" for name in METHODS.split()),
    *(f"F.{name}(x)" for name in ACTIVATIONS.split()),
    *(f"x ** {power}" for power in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 1.5)),
    *(f"torch.{name}(x).to(x.dtype)" for name in ("isnan", "isinf", "isfinite", "isposinf", "isneginf", "logical_not")),
    *(f"x {sign} y" for sign in ("+", "-", "*", "/", "**", "%")),
    *(f"torch.{name}(x, y)" for name in ("maximum", "minimum", "atan2", "fmod", "logaddexp", "xlogy")),
    *(f"torch.where(x {sign} y, x, -y)" for sign in ("<", "<=", ">", ">=", "==", "!=")),
    *("x.clamp(min=0)", "x.clamp(max=1)", "x.clamp(-1, 2)", "x.clamp(min=y)", "x.clamp(y, y * y)", "2 ** x", "1 / x"),
    *("F.gelu(x, approximate='tanh')", "F.softplus(x, 2, 5)", "F.elu(x, 0.5)", "F.threshold(x, 0.5, 4)"),
    *("x.nan_to_num(1, 2, 3)", "x.logit(0.25)", "torch.special.ndtr(x)", "x.masked_fill(y > 0, 2)", "x * y.detach()"),
    *("torch.lerp(x, y, 0.25)", "torch.lerp(x, y, 0.75)", "torch.lerp(y, y + 1, x)", "torch.addcmul(x, x, y, value=2)"),
    *("torch.div(x, y, rounding_mode='floor')", "torch.div(x, y, rounding_mode='trunc')", "torch.add(x, y, alpha=2)"),
    *("x.half().to(x.dtype)", "x.bfloat16().to(x.dtype)", "torch.where(x > 0, x.sqrt(), y)"),
    *(f"F.{name}_loss(x, y, reduction='none')" for name in ("mse", "l1", "huber", "smooth_l1")),
    "F.binary_cross_entropy_with_logits(x, y, reduction='none')",
    "F.binary_cross_entropy_with_logits(x, y, reduction='none', pos_weight=torch.full_like(x, 2))",
    *("F.kl_div(x, y, reduction='none')", "F.kl_div(x, y, reduction='none', log_target=True)"),
]

# x and y are [R, C], and the result is broadcast to that.
ROWS = [
    *(f"x.{name}(1, keepdim=True)" for name in ("sum", "mean", "var", "std", "amax", "amin", "logsumexp", "nansum")),
    *("x.max(1, keepdim=True).values", "x.min(1)[0][:, None]", "x.max(1).indices[:, None].to(x.dtype)"),
    *("x.argmax(1, keepdim=True).to(x.dtype)", "x.argmin(1, keepdim=True).to(x.dtype)"),
    *("x.softmax(1)", "x.log_softmax(1)", "F.softmin(x, 1)", "x.cumsum(1)", "x.norm(dim=1, keepdim=True)"),
    *("x.norm(1, 1, True)", "(x > 0).any(1, keepdim=True) * y", "(x > 0).all(1, keepdim=True) * y"),
    *("torch.cat([x, x[:, :1], y - 3], 1).amax(1, keepdim=True)", "torch.stack([x, -y, x]).amin(0)"),
    *("x.norm(math.inf, 1, True)", "x.max()", "(-x[:3]).min()", "(x > 0).any(()) * y", "(x > 0).all([]) * y"),
    *("x.count_nonzero(1)[:, None] * y", "torch.linalg.vecdot(x, y)[:, None]"),
]
FINITE_ROWS = [
    *("F.normalize(x)", "F.layer_norm(x, x.shape[1:], y[0], y[1])", "F.rms_norm(x, x.shape[1:], y[0], 1e-3)"),
    *("F.cosine_similarity(x, y)[:, None]", "F.pairwise_distance(x, y, keepdim=True)", "torch.cdist(x, y) @ x"),
    *("x.cumprod(1)", "x.tril() + y.triu(1)", "x.roll(1, 1)", "x.roll(-2, 0)", "F.pad(x, (0, 0, 1, -1))"),
    *("F.pad(x.diff(), (1, 0), value=2)", "x[:1].repeat(x.shape[0], 1)", "F.glu(torch.cat([x, y], 1))"),
    *("F.prelu(x, y[0])", "torch.outer(x[:, 0], y[-1])", "x @ torch.eye(x.shape[1], dtype=x.dtype)"),
    *("x[:, :3].prod(1, True)", "x[:, :3].flip(1) @ y[:3]", "torch.cross(x[:, :3], y[:, :3], dim=1) @ y[:3]"),
    *("(x @ y.T).diagonal()[:, None]", "x @ y[0].diag()", "F.binary_cross_entropy((x + 2) / 4, y.sigmoid().detach())"),
    *("F.mse_loss(x, y)", "F.kl_div(x, y.exp(), reduction='batchmean')", "x.max() * y.var()"),
    *("F.normalize(x, dim=None)", "(x @ y.T > 0).diagonal()[:, None] * y"),
    *("F.one_hot(x.argmax(1), x.shape[1]) * y", "x * torch.arange(1, 2 * x.shape[1] + 1, 2) / x.numel() ** 0.5"),
]
INTEGERS = [
    *(f"x {sign} y" for sign in ("+", "-", "*", "//", "%", "&", "|", "^")),
    *("-x", "~x", "x.abs()", "x.sign()", "x ** 3", "x.clamp(-5, 2**60 + 1)", "torch.maximum(x, y)", "torch.fmod(x, y)"),
    *("torch.div(x, y, rounding_mode='trunc')", "(x == y).long()", "(x.int() * y.int()).long()", "x.cumsum(1)"),
    *(
        "(x.to(torch.uint8) == -1).long()",
        "(x.to(torch.uint8).any(1, keepdim=True) - 2).long()",
        "F.threshold(x, 1, 4)",
    ),
    *("torch.einsum('rc->r', x.to(torch.uint8))[:, None]", "(x % 100 * torch.scalar_tensor(2**24 + 1)).long()"),
    *("(x.to(torch.uint8) + 200).long()", "x.sum(1, keepdim=True)", "x.amax(1, keepdim=True)", "x.argmin(1)[:, None]"),
]


@functools.cache
def table(entries, dtype=""):
    def function(xs, ys):
        rows = zip(entries, xs.unbind(), ys.unbind(), strict=True)
        return torch.stack(
            [eval(entry, {"torch": torch, "F": F, "math": math, "x": x, "y": y}).expand_as(x) for entry, x, y in rows]
        )

    shape = f"{dtype}[{len(entries)}, R, C]"
    return fusedops.fuse(f"xs: {shape}, ys: {shape} -> {shape}")(function)


def is_unsettled(entry, what, x, y):
    """Where torch's own answer differs between its vector and scalar loops, or between its releases."""
    unsettled = torch.zeros_like(x, dtype=torch.bool)
    if entry.startswith("x ** "):  # whether it takes a root for a half
        unsettled = x == -math.inf
    elif "gradient" in what and re.match(r"F\.(\w?elu|relu6|hard|softshrink)|x\.logit", entry):
        unsettled = x.isnan()
    elif "gradient" in what and "atan2" in entry:
        unsettled = (x == 0) & (y == 0)
    elif "gradient" in what and "with_logits" in entry:
        unsettled = y.isinf()
    return unsettled


def check(entries, x, y, declared=""):
    op, inputs = table(tuple(entries), declared), [each.expand(len(entries), -1, -1) for each in (x, y)]
    got = results(op, inputs, x.dtype, [True, True], {})
    wanted = results(function_of(op), inputs, torch.float64, [True, True], {})
    # Both round, and a few of the formulas cancel.
    tolerance = {torch.float64: 1e-9, torch.float32: 2e-4, torch.int64: 0}[x.dtype]
    failures = []
    for what in wanted:
        for entry, ours, theirs in zip(entries, got[what], wanted[what], strict=True):
            theirs = theirs.to(ours.dtype)
            is_close = ours.isclose(theirs, tolerance, tolerance, equal_nan=True) if tolerance else ours == theirs
            is_close |= is_unsettled(entry, what, x, y)
            if wrong := [tuple(at) for at in (~is_close).nonzero().tolist()]:
                cases = [f"x={x[at]:g} y={y[at]:g} at {at}: {ours[at]:g} for {theirs[at]:g}" for at in wrong[:4]]
                failures.append(f"{entry}, {what}, {len(wrong)} wrong: {'; '.join(cases)}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_elementwise(dtype):
    points = torch.tensor(POINTS, dtype=dtype)
    check(ELEMENTWISE, *torch.meshgrid(points, points, indexing="ij"))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("width", [3, 37])
def test_rows_with_ties_and_infinities(dtype, width):
    inf, nan = math.inf, math.nan
    starts = [[0, 0], [2, 2], [-2, -2], [inf, 1], [inf, inf], [-inf, 1], [inf, -inf], [1, nan], [nan, nan], [90, -90]]
    x = torch.randint(-4, 5, (len(starts) + 3, width)).to(dtype) / 2
    x[: len(starts), -2:] = torch.tensor(starts)
    x[-3:] = torch.tensor([[-inf], [0], [1.5]])
    check(ROWS, x, torch.randint(1, 5, x.shape).to(dtype))


@pytest.mark.slow
def test_other_functions_of_matrices():
    x, y = torch.randint(-4, 5, (2, 7, 19)).double() / 2
    x[2], y[3] = 0, x[4]
    check(FINITE_ROWS, x, y)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_a_logarithm_of_a_power_of_its_base_is_whole(dtype):
    exponents = torch.arange(-37.0, 38, dtype=torch.float64).expand(2, 1, -1) * torch.tensor([3, 1]).view(2, 1, 1)
    powers = (torch.tensor([2, 10]).view(2, 1, 1) ** exponents).to(dtype)
    assert table(("x.log2()", "x.log10()"))(powers, powers).tolist() == exponents.tolist()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_logarithms_around_the_powers_of_their_bases(dtype):
    """Within two units in the last place, and never on the other side of a whole number."""
    most, steps = math.log10(torch.finfo(dtype).max) // 1 - 1, torch.arange(-40, 41, dtype=torch.float64)
    exponents = torch.arange(-most, most + 1, dtype=torch.float64).expand(2, -1)[..., None]
    powers = (torch.tensor([2, 10]).view(2, 1, 1) ** exponents).to(dtype)
    x = (powers * (1 + steps * torch.finfo(dtype).eps)).to(dtype)
    got = table(("x.log2()", "x.log10()"))(x, x)
    exact = torch.stack([x[0].double().log2(), x[1].double().log10()])
    torch.testing.assert_close(got.double(), exact, rtol=2 * torch.finfo(dtype).eps, atol=0)
    assert ((got - exponents) * steps >= 0).all() and torch.equal(got[0].floor(), exact[0].to(dtype).floor())


def test_integers_are_exact():
    values = torch.tensor([-(2**62), -(2**53) - 1, -7, -2, -1, 1, 2, 7, 300, 2**31, 2**53 + 1, 2**63 - 1])
    check(INTEGERS, *torch.meshgrid(torch.cat([values, values[:1] * 0]), values, indexing="ij"), "int64")

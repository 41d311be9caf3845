"""Functions that are hard to put into loops, at sizes of one element, of a part of a block, and of several blocks."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import fusedops
from fusedops import scan
from fusedops.fusing import compile_function
from fusedops.meta.shapes import linear_form
from tests.contract.checks import threads
from tests.fuse.comparing import compare

CASES = {}
SIZES = {
    1: dict(zip("NDIJTBHKVSF", (5, 3, 4, 7, 3, 2, 5, 3, 4, 2, 6), strict=True)),
    2: dict.fromkeys("DIJTBHKVSF", 1) | {"N": 2},
    3: dict(zip("NDIJTBHKVSF", (150, 19, 201, 139, 11, 5, 70, 33, 131, 67, 90), strict=True)),
}


def case(shapes):
    return lambda function: CASES.setdefault(function.__name__, (shapes, function))


@case("w: [N, N], x: [N, D] -> [N, N], [N-1, D], [N], [N], [D, D]")
def one_size_on_several_axes(w, x):
    k = torch.exp(-(x[:, None] - x).square().sum(-1) / 4) * (x[:, 0][:, None] + 2)
    return w + w.T * w, x[1:] - x[:-1] * x[0], (k + k.T).softmax(0).sum(1), (w @ w.T @ x).tanh().amax(1), x.T @ x


@case("x: [I, D], y: [J, D] -> [I], [J], [I, D]")
def pairs_reduced_both_ways(x, y):
    c = (x[:, None] - y).square().sum(-1)
    f = x.new_zeros(x.shape[0])
    for _ in range(2):
        g = -(f[:, None] - c).logsumexp(0)
        f = -(g - c).logsumexp(1)
    r = x[:, None] - y
    return f, g, (r * (c + 1)[..., None] ** -1.5).sum(1)


@case("x: [T, B, H], w: [H, 3*H], u: [H, H] -> [T, B, 2*H], [B, H], [B, H], [T, B]")
def stacked_scans(x, w, u):
    def gru(h, x):
        r, z, n = (h @ w).chunk(3, -1)
        n = torch.tanh(x + r.sigmoid() * n)
        h = torch.lerp(n, h, z.sigmoid())
        return h, h

    z = torch.zeros_like(x[0])
    _, a = scan(gru, z, x)
    last, b = scan(lambda h, x: (torch.tanh(h @ u + x), h @ u.T), a[-1], a, reverse=True)
    return torch.cat([a, b], -1), last, (b.softmax(0) * a).sum(0), a.norm(dim=-1)


@case("k: [B, T, K], v: [B, T, V], q: [B, T, K], s0: [B, K, V] -> [B, T, V], [B, K, V], [B, T]")
def matrix_states_read_after_the_scan(k, v, q, s0):
    def step(c, x):
        s, n = c
        k, v = x
        s = torch.tanh(s * k.sigmoid()[..., None] + k[..., None] * v[:, None])
        n = n * 0.9 + k.exp()
        return (s, n), (s, n)

    (s, _), (states, ns) = scan(step, (s0, torch.ones_like(s0[..., 0])), (k, v), dim=1, reverse=True)
    o = torch.einsum("btk,btkv->btv", q, states) / (ns * q * q).sum(-1, keepdim=True)
    return F.rms_norm(o, o.shape[-1:], eps=1e-3), s, states.amax((-1, -2))


@case("p: [B, N, D], dt: [T], m: [B, S, D] -> [B, N, D], [T], int64[T]")
def pairs_inside_a_step(p, dt, m):
    def step(c, dt):
        p, e, i = c
        r = p[:, :, None] - p[:, None]
        d = (r * r).sum(-1, keepdim=True) + 1
        a = (p @ m.mT).softmax(-1) @ m
        p = p + 0.1 * dt * ((r / d).mean(2) + a)
        e = e * 0.5 + p.square().mean()
        return (p, e, i + 1), (e, i * i)

    (p, _, _), (e, i) = scan(step, (p, dt.new_zeros(()), torch.tensor(3)), dt)
    return p, e, i


@case("x: [..., D], a: [D, F], b: [V, F], t: int64[...] -> [], [...], bool[...]")
def a_chain_of_large_products(x, a, b, t):
    z = F.linear(F.gelu(x @ a), b)
    lp = z.log_softmax(-1)
    loss = -torch.where(t[..., None] == torch.arange(z.shape[-1]), lp, 0).sum(-1)
    return loss.mean(), z.max(-1).values + z.amin(-1), z.argmax(-1) == t


@case("x: [T, B, D], w: [D+H, 2*H], h: [B, H], c: [T, 3] -> [T, B, H], [T, 3]")
def a_cell_on_joined_inputs(x, w, h, c):
    def step(h, x):
        x, c = x
        a, b, _ = c.unbind()
        g = F.glu(torch.cat([x, h], -1) @ w)
        return g * a.sigmoid() + b * 0.1, (h, c.softmax(0))

    x = torch.cat([torch.zeros_like(x[:1]), x[:-1]])
    return scan(step, h, (x, c))[1]


def draw(slot, sizes):
    shape = [linear_form(dim, sizes)[0] for dim in slot.shape.dims]
    if slot.shape.ellipsis_at is not None:
        shape = [2, sizes["I"], *shape]
    if slot.dtype:
        return torch.randint(sizes["V"], shape)
    return torch.randn(shape, dtype=torch.float64) / (shape[0] ** 0.5 if slot.name in "wuab" else 1)


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    shapes, function = CASES[name]
    op = fusedops.fuse(shapes)(function)
    for count, sizes in SIZES.items():
        with threads(count):
            compare(op, [draw(slot, sizes) for slot in op.meta.inputs])


@pytest.mark.parametrize(
    ("name", "large"),
    [
        ("pairs_reduced_both_ways", {"n_I", "n_J"}),
        ("matrix_states_read_after_the_scan", {"n_T", "n_K", "n_V"}),
        ("a_chain_of_large_products", {"rest_size", "n_F"}),
        ("a_chain_of_large_products", {"rest_size", "n_V"}),
    ],
)
def test_no_temporary_is_large(name, large):
    temporaries = re.findall(r"const Temporary<.*{(.*)}", compile_function(*CASES[name]).source)
    assert temporaries
    assert [line for line in temporaries if large <= set(re.findall(r"\w+", line))] == []


def test_an_unused_output_and_the_edges_of_exp_and_log():
    @fusedops.fuse("x: [N] -> [N], [N], [N], [N]")
    def edges(x, *, scale: float = 2.0):
        assert isinstance(scale, float) and isinstance(x.shape[0], int) and isinstance(x, torch.Tensor)
        return scale * x, x.log(), x.log1p(), x.exp()

    x = torch.zeros(3, requires_grad=True)
    edges(x)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2]

    for dtype in (torch.float32, torch.float64):
        limits = torch.finfo(dtype)
        special = [0, -0.0, 1, -1, -2, math.inf, -math.inf, math.nan, limits.max, limits.tiny, 1 + limits.eps]
        spread = torch.logspace(-30, 30, 5001, dtype=torch.float64)
        x = torch.cat([torch.tensor(special, dtype=torch.float64), spread, -spread, torch.linspace(-80, 88, 5001)])
        x = x.to(dtype)
        for got, function in zip(edges(x)[1:], (torch.log, torch.log1p, torch.exp), strict=True):
            wanted = function(x.double()).to(dtype)
            # Results within a few times the smallest normal number may be flushed to zero.
            torch.testing.assert_close(got, wanted, rtol=3 * limits.eps, atol=4 * limits.tiny, equal_nan=True)


def test_an_unused_last_carry_has_no_part_in_the_gradients():
    @fusedops.fuse("x: [T, B, H], w: [H, H], p: [H] -> [T, B, H], [T, B, H], [B, H]")
    def both_ways(x, w, p):
        def step(h, x_t):
            return (torch.tanh(h @ w) * 0.1 + 1) * (x_t * p.exp()).sqrt(), h

        start = torch.ones_like(x[0])
        last, forward = scan(step, start, x)
        return forward, scan(step, start, x.square(), reverse=True)[1], last

    inputs = [torch.rand(4, 2, 3).double() + 0.5, torch.randn(3, 3).double(), torch.randn(3).double()]
    for used in (None, [0], [1], [2]):
        compare(both_ways, inputs, used=used)
    for output, final in ((0, -1), (1, 0)):
        x = inputs[0].clone()
        x[final] = 0  # where the root's slope is infinite
        compare(both_ways, [x, *inputs[1:]], used=[output])
        assert torch.autograd.grad(both_ways(x.requires_grad_(), *inputs[1:])[output].sum(), x)[0].isfinite().all()


def test_a_nan_that_feeds_only_unused_carries_stays_out_of_a_products_gradients():
    @fusedops.fuse("x: [T, B, H], w: [H, H], u: [H, H] -> [T, B, H], [B, H], [B, H], [B, H]")
    def delayed(x, w, u):
        def step(carry, x_t):
            newer, older = carry
            return (torch.tanh(x_t @ w + newer @ u), newer), older

        zeros = torch.zeros_like(x[0])
        (newer, older), ys = scan(step, (zeros, zeros), x)
        swapped = scan(lambda pair, x_t: ((pair[1] * x_t.exp(), pair[0] + 1), None), (zeros, zeros), x)[0][1]
        return ys, newer, older, swapped

    x, w, u = (torch.randn(shape, dtype=torch.float64) for shape in ((5, 2, 3), (3, 3), (3, 3)))
    for step in (-1, -2, -3):
        spoilt = x.clone()
        spoilt[step, 0, 1] = math.nan
        for used in (None, [0], [1], [2], [3], [0, 2]):
            compare(delayed, [spoilt, w, u], used=used)
    u[0, 0] = math.inf
    compare(delayed, [x[:2], w, u], used=[0])

"""On CUDA, a function that is a Map or a Scan runs their kernels, and any other runs as it is and says so."""

import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusedops
from benchmarks.fuse import example
from fusedops.build import cache
from fusedops.fusing import WidenedFunction, compile_function
from fusedops.fusing.on_cuda import OnCuda, Twin, twins_of
from fusedops.runtime.loading import binding
from tests import emulator
from tests.fuse.comparing import compare, results, transposed

LOSS = "x: [..., C], y: [C], kept: bool[...] -> [], [..., C], bool[..., C]"
CELL = "x: [B, T, C], decay: [C, N], h0: [B, C] -> [B, T, C], [B, C, N]"


def loss(x, y, kept, *, power: float = 1.5):
    error = torch.lerp(F.silu(x), y, x.sigmoid()).abs() * kept[..., None]
    return ((error + 1) ** power).mean(), torch.where(x > 0, x.sqrt(), x.clamp(min=-1)), x >= y


def cell(x, decay, h0):
    def step(h, x_t):
        h = torch.maximum(decay.sigmoid() * h, x_t[..., None])
        return h, h.tanh().sum(-1)

    last, ys = fusedops.scan(step, h0[..., None].expand(-1, -1, decay.shape[1]) - 1, x, dim=1, reverse=True)
    return ys, last


def formula_of(signature, function):
    compiled = compile_function(signature, function)
    meta = compiled.signature.meta
    return OnCuda(meta, WidenedFunction(function, meta), compiled, __name__)


@functools.cache
def twins(backend):
    """Each function's call as the runtime makes it on CUDA. The function itself is then out of reach."""
    formulas = {function: formula_of(signature, function) for signature, function in ((LOSS, loss), (CELL, cell))}
    if backend == emulator.EMULATED:
        source = "".join(formula.source for formula in formulas.values())
        objects = emulator.cuda_pass_objects(cache.store_source("twins", ".cpp", source))
        flags = ["-O0", *backend.cflags, "-DFUSEDOPS_HAS_CUDA_PASS"]
        with mock.patch.object(binding, "DISPATCH_KEYS", {"cuda": "CPU"}):
            library = fusedops.load_inline("twins", source, extra_cflags=flags, extra_ldflags=map(str, objects))
        for operator in library._operators.values():
            operator.kernel.devices = {"cpu"}
        for formula in formulas.values():
            formula.device_type = "cpu"
            formula.attach(library)

    def call(formula, *inputs, **attrs):
        values = [*(x.to(backend.tensor_device) for x in inputs), *attrs.values()]
        with mock.patch.object(formula, "outputs", side_effect=AssertionError("the function ran")):
            return tuple(out.cpu() for out in formula.stand_in(values))

    return {function: functools.partial(call, formula) for function, formula in formulas.items()}


def halves(*shape):
    return torch.randint(-4, 5, shape) / 2


@pytest.mark.slow
@pytest.mark.cuda_kernels
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_a_map_and_a_scan_have_the_functions_values_and_gradients(backend, dtype):
    """The root of a negative x makes its gradient NaN, as in torch, though `where` does not take it."""
    inputs = [halves(2, 5, 37), halves(37) + 0.25, halves(2, 5) > 0]
    compare(twins(backend)[loss], inputs, dtype, layout=transposed, function=loss, power=1.5)
    # With a factor of a half, the ties of the maximum are exact.
    compare(twins(backend)[cell], [halves(3, 9, 5), torch.zeros(5, 4), halves(3, 5)], dtype, function=cell)


@pytest.mark.slow
@pytest.mark.cuda_kernels
def test_second_derivatives_of_a_map(backend):
    def gradient_of(function):
        def gradient(x, y, kept):
            x, y = x.requires_grad_(), y.requires_grad_()
            return torch.autograd.grad(function(x, y, kept, power=2.5)[0], (x, y), create_graph=True)

        inputs = [torch.linspace(0.1, 2, 12).view(4, 3), torch.tensor([-1.0, 3.0, 4.0]), torch.arange(4) > 0]
        return results(gradient, inputs, torch.float64, [True] * 3, {})

    torch.testing.assert_close(gradient_of(twins(backend)[loss]), gradient_of(loss))


def elman(x, w):
    return fusedops.scan(lambda h, row: (torch.tanh(row + h @ w),) * 2, x.new_zeros(x.shape[1:]), x)[1]


@pytest.mark.parametrize(
    ("signature", "function", "is_twin"),
    [
        ("x: [I, D], y: [J, D] -> [I, J]", lambda x, y: (x[:, None] - y).abs().sum(-1), True),
        ("x: [R, C], y: [C] -> [R]", lambda x, y: -(x * y).mean(1) * 2, True),
        ("x: [R, C], y: [C] -> [C, R]", lambda x, y: (x + y).T, True),
        ("x: [R, C], y: [C] -> [R, C]", lambda x, y: (x + y).softmax(1), False),
        ("x: [R, C], y: [C] -> [R]", lambda x, y: (x * y).sum(1) + 1, False),
        ("x: [R, C], y: [C] -> [R]", lambda x, y: (x * y).amax(1), False),
        ("x: [R, C], y: [C] -> [R]", lambda x, y: x[:, 0], False),
        # A Map would add y once for each row.
        ("x: [R, C], y: [C] -> [R, C], [C]", lambda x, y: (x, y * 2), False),
        ("x: [R, C], y: [C] -> [C]", lambda x, y: x.sum(0) + y, False),
        ("x: [N, N], y: [N] -> [N, N]", lambda x, y: x.T + y, False),
        ("x: [N, c], y: [C] -> [N, c, C]", lambda x, y: x[..., None] + y, False),
        ("x: int64[N], y: int64[N] -> int64[N]", lambda x, y: x * y, False),
        ("x: [T, B, H], w: [H, H] -> [T, B, H]", elman, False),
    ],
)
def test_what_is_a_map(signature, function, is_twin):
    assert {isinstance(twin, Twin) for twin in twins_of(compile_function(signature, function))[1].values()} == {is_twin}


def test_help_says_what_runs_on_cuda():
    assert "On CUDA it runs the function in eager torch" in example("layer_norm").__doc__
    for name in ("focal_loss", "wkv"):
        assert "On CUDA it runs as a Map or a Scan" in example(name).__doc__


def test_the_first_call_of_the_function_on_cuda_warns():
    formula = formula_of("x: [R, C] -> [R, C]", lambda x: x.softmax(1))
    formula.device_type = "cpu"
    x = torch.randn(2, 3)
    with pytest.warns(UserWarning, match="has no CUDA kernel, since .*Its function runs there"):
        torch.testing.assert_close(formula.stand_in([x]), [x.softmax(1)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        formula.stand_in([x])


def scaled(x, *, tau: float = 2.0, k: int = 2, beta: float = 1.0):
    x = x * (1 / (abs(tau) ** 2 - 1)) + 1 / (k**2 - x.shape[-1]) + 1 / (x.numel() - 15)
    return F.smooth_l1_loss(x, -x, reduction="none", beta=beta)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_map_runs_only_where_the_function_would_not_raise(is_compiled):
    formula = formula_of("x: [..., C] -> [..., C]", scaled)
    formula.device_type = "cpu"
    formula._ops = {twin.name: lambda x, *_: x + 1 for twin in formula.twins.values()}
    call = torch.compile(formula.stand_in, backend="eager", fullgraph=True) if is_compiled else formula.stand_in
    for x in (torch.randn(2, 3, 9), torch.randn(4, 3), torch.randn(6, 7)):
        assert torch.equal(call([x, 2.0, 2, 1.0])[0], x + 1)
    for shape, *attrs in (((2, 3), -1.0, 2, 1.0), ((2, 9), 2.0, 3, 1.0), ((5, 3), 2.0, 2, 1.0), ((2, 3), 2.0, 2, -1.0)):
        with pytest.raises((ZeroDivisionError, RuntimeError), match=r"division by zero|negative"):
            formula.stand_in([torch.randn(shape), *attrs])

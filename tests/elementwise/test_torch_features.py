"""Transforms, higher derivatives and tracing, which are the same on every back end."""

import io
from contextlib import contextmanager

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap
from torch.utils._python_dispatch import TorchDispatchMode

import fusedops
from tests.compiled_backward import by_compiled_autograd
from tests.elementwise.drawn import K, mix
from tests.elementwise.test_kernels import stream_reference


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


class KernelCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace.startswith("_elementwise"):
            self.calls.append((op.name().partition("::")[2], args))
        return op(*args, **kwargs or {})

    def names(self):
        return [name for name, _ in self.calls]


@contextmanager
def given(op, formula):
    """The library is shared, and nothing public takes a formula back."""
    op.set_formula(formula)
    try:
        yield
    finally:
        for kernel in op._operator.kernel.family():
            kernel.rule = kernel.formula = None
        op._operator._revise()


def broadcast_formula(a, b, c, k):
    out, terms = mix(*torch.broadcast_tensors(a, b, c))
    return out, terms.sum()


def scalar(function):
    def of(x):
        out, total = function(x, x.flip(0), x[0] * x[1], K)
        return (out * out).sum() + total

    return of


def test_check_op_passes(cpu_ops):
    fusedops.testing.check_op(cpu_ops.broadcast, randn(2, 3), randn(3), randn(2, 1), K, reference=broadcast_formula)


def test_compiled_autograd_takes_an_eager_map_and_scan(cpu_ops):
    torch.compiler.reset()
    inputs = [each.requires_grad_() for each in (randn(2, 6, 5), randn(2, 6, 5), randn(5))]
    of_map, x = scalar(cpu_ops.broadcast), inputs[2]

    def slope(total):
        return torch.autograd.grad(total, x, create_graph=True)[0].square().sum()

    def loss():
        return cpu_ops.stream(*inputs)[0].sum() + slope(of_map(x))

    torch.testing.assert_close(by_compiled_autograd(loss(), inputs), torch.autograd.grad(loss(), inputs))
    with pytest.raises(RuntimeError, match="stream has no second derivative"):
        by_compiled_autograd(slope(cpu_ops.stream(*inputs)[0].sum()), inputs, fullgraph=False)


def test_per_sample_gradients_take_one_call_each_way(cpu_ops):
    a, b, c = randn(4, 3, 2, 6, 5), randn(2, 6, 3, 5), randn(5)

    def per_sample(function):
        gradient = grad(lambda c, a, b: function(a, b, c).square().sum())
        return vmap(vmap(gradient, (None, 0, 2)), (None, 0, None))(c, a, b)

    with KernelCalls() as seen:
        ours = per_sample(lambda *inputs: cpu_ops.stream(*inputs)[0])
    assert seen.names() == ["stream__mapped", "stream__mapped_grad"]
    torch.testing.assert_close(ours, per_sample(stream_reference))


@pytest.mark.parametrize("batch", [0, 1, 3])
def test_vmap_keeps_the_batch_apart_from_broadcast_dimensions(cpu_ops, batch):
    inputs = randn(5, batch), randn(3, 1), randn(batch)
    expected = mix(inputs[0].T[:, None], inputs[1], inputs[2][:, None, None])
    mapped = vmap(cpu_ops.broadcast, (1, None, 0, None))
    torch.testing.assert_close(mapped(*inputs, K), (expected[0], expected[1].sum((1, 2))))
    assert [each.shape for each in mapped(*(x.to("meta") for x in inputs), K)] == [(batch, 3, 5), (batch,)]


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_a_map_has_second_derivatives_in_any_mix_of_modes(cpu_ops, outer, inner):
    x = randn(3)
    torch.testing.assert_close(*(outer(inner(scalar(each)))(x) for each in (cpu_ops.broadcast, broadcast_formula)))


@pytest.mark.parametrize("modes", ["rrr", "fff", "rfr", "ffr", "frf"])
def test_a_third_derivative_comes_from_the_formula_or_is_an_error(cpu_ops, modes):
    def third(function):
        function = scalar(function)
        for mode in modes:
            function = {"r": jacrev, "f": jacfwd}[mode](function)
        return function(x)

    x = randn(2)
    with pytest.raises((RuntimeError, NotImplementedError), match=r"broadcast has no .* derivative: .*set_formula"):
        third(cpu_ops.broadcast)
    with given(cpu_ops.broadcast, formula=broadcast_formula):
        torch.testing.assert_close(third(cpu_ops.broadcast), third(broadcast_formula))


@pytest.mark.parametrize("outer", [jacfwd, jacrev])
@pytest.mark.parametrize("inner", [jacfwd, jacrev])
def test_so_does_the_second_of_a_scan(cpu_ops, outer, inner):
    def formula(a, b, c, initial_h, initial_s, k):
        y = stream_reference(a, b, c)
        return y, y.sum(2), y[:, 0], y[:, 0]  # only y is differentiated

    def second(function):
        return outer(inner(lambda c: function(a, a.cos(), c, None, None, K)[0].square().sum()))(c)

    a, c = randn(1, 3, 2), randn(2)
    with pytest.raises((RuntimeError, NotImplementedError), match=r"stream has no .* derivative: .*set_formula"):
        second(cpu_ops.stream)
    with given(cpu_ops.stream, formula=formula):
        torch.testing.assert_close(second(cpu_ops.stream), second(formula))


def test_a_formula_stands_in_for_no_kernel(cpu_ops):
    def unused(a, b, c, k):
        raise AssertionError("the formula ran")

    x = randn(4, 3).requires_grad_()
    with given(cpu_ops.broadcast, formula=unused), KernelCalls() as seen:
        vmap(scalar(cpu_ops.broadcast))(x).sum().backward()
        torch.func.jvp(scalar(cpu_ops.broadcast), (x,), (x,))
    assert seen.names() == ["broadcast__mapped", "broadcast__mapped_grad", "broadcast", "broadcast__tangent"]


def test_only_the_gradients_that_are_needed_are_asked_for(cpu_ops):
    a, b = randn(3), randn(3).requires_grad_()
    with KernelCalls() as seen:
        torch.autograd.grad(cpu_ops.broadcast(a, b, a, K)[1], b, create_graph=True)
    name, (_, _, _, grad_out, _, _, needs, *_) = seen.calls[-1]
    assert (name, grad_out, needs) == ("broadcast_grad", None, 0b010)


def test_one_graph_serves_every_length(cpu_ops):
    compiled = torch.compile(lambda a, c: cpu_ops.stream(a, a, c)[0], backend="aot_eager", fullgraph=True, dynamic=True)
    for steps in (5, 40):
        a, c = randn(2, steps, 3), randn(3).requires_grad_()
        with torch._dynamo.config.patch(error_on_recompile=True):
            ys = compiled(a, c), stream_reference(a, a, c)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), c) for y in ys))


def test_an_exported_program_is_saved_and_loaded(cpu_ops):
    class Model(torch.nn.Module):
        def forward(self, a, b):
            return cpu_ops.broadcast(a, b, b, K)

    rows = torch.export.Dim("rows")
    program = torch.export.export(Model(), (randn(4, 1), randn(3)), dynamic_shapes=({0: rows}, None))
    file = io.BytesIO()
    torch.export.save(program.run_decompositions(), file)
    a, b = randn(6, 1), randn(3)
    torch.testing.assert_close(torch.export.load(file).module()(a, b), broadcast_formula(a, b, b, K))

"""Gradient wiring, and the errors that stand where a wrong derivative would."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, jacrev
from torch.testing import assert_close

import fusedops
from tests.op_calls import RecordCalls
from tests.sdk.libraries import randn


def derivative(function, x, order):
    y = function(x)
    for _ in range(order):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y


def func_derivative(function, x, order):
    for _ in range(order):
        function = grad(lambda x, inner=function: inner(x).sum())
    return function(x)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function()
    return saved


@pytest.mark.parametrize("name", ["cube", "by_rule", "kernel_and_rule"])
def test_second_derivatives(ops, name):
    op, x = getattr(ops, name), randn(3, grad=True)
    assert gradgradcheck(op, x)
    assert_close(jacrev(grad(lambda x: op(x).sum()))(x), torch.diag(6 * x))
    assert_close(torch.vmap(grad(grad(op)))(x), 6 * x)
    assert_close(compiled(lambda x: func_derivative(op, x, 2))(x.detach()), 6 * x)


def test_second_derivative_through_an_output(ops):
    x = randn(3, grad=True)
    assert gradgradcheck(ops.exponential, x)
    assert_close(func_derivative(ops.exponential, x, 2), x.exp())


@pytest.mark.parametrize("differentiate", [derivative, func_derivative])
@pytest.mark.parametrize("name", ["by_rule", "kernel_and_rule"])
def test_a_rule_gives_any_order(ops, name, differentiate):
    x = randn(3, grad=True)
    for order, expected in enumerate([x**6, 6 * x**5, 30 * x**4, 120 * x**3, 360 * x**2]):
        assert_close(differentiate(lambda x: getattr(ops, name)(x) ** 2, x, order), expected)


@pytest.mark.parametrize("differentiate", [derivative, func_derivative])
def test_the_kernel_gives_the_first_derivative_and_the_rule_the_rest(ops, differentiate):
    for order in (1, 2):
        with RecordCalls() as recorded:
            differentiate(ops.kernel_and_rule, randn(3, grad=True), order)
        assert [call.op._opname for call in recorded.calls] == ["kernel_and_rule", "kernel_and_rule_grad"]


@pytest.mark.parametrize("differentiate", [derivative, func_derivative])
@pytest.mark.parametrize(
    ("name", "order", "missing"),
    [("forward_only", 1, "first"), ("first_only", 2, "second"), ("sine", 2, "second"), ("cube", 3, "third")],
)
def test_a_missing_derivative_is_an_error(ops, name, order, missing, differentiate):
    x = randn(3, grad=True)
    differentiate(getattr(ops, name), x, order - 1)
    with pytest.raises(RuntimeError, match=f"{name} has no {missing} derivative"):
        differentiate(lambda x: getattr(ops, name)(x) + x**5, x, order)


def test_compiled_code_raises_only_when_the_backward_runs(ops):
    out = compiled(ops.forward_only)(randn(3, grad=True))
    with pytest.raises(RuntimeError, match="no first derivative"):
        out.sum().backward()


@pytest.mark.parametrize("name", ["cube", "cube_"])
def test_forward_mode_needs_a_formula_or_a_rule(ops, name):
    op = getattr(ops, name)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: op(x.clone()), (randn(3),), (randn(3),))
    with forward_ad.dual_level(), torch.no_grad(), pytest.raises(NotImplementedError, match="forward-mode"):
        op(forward_ad.make_dual(randn(3), randn(3)))


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_a_gradient_that_the_backward_does_not_read_is_an_error(ops, wrap):
    op, x = wrap(ops.unread_cos), randn(3, grad=True)
    assert_close(torch.autograd.grad(op(x)[0].sum(), x)[0], x.cos())
    with pytest.raises(RuntimeError, match="a gradient reached the output `cos`"):
        sum(op(x)).sum().backward()


def test_an_omitted_input_is_a_constant(ops):
    x, y = randn(3, grad=True), randn(3, grad=True)
    ops.constant_y(x, y).sum().backward()
    assert_close(x.grad, y)
    assert y.grad is None


def test_only_what_the_backward_names_is_saved_and_it_is_freed(ops):
    x, y = randn(3, grad=True), randn(3)
    (slope,) = saved_by(lambda: ops.sine(x))
    assert_close(slope, x.cos())
    assert [tensor.data_ptr() for tensor in saved_by(lambda: ops.constant_y(x, y))] == [y.data_ptr()]

    hidden = x + 1
    alive = weakref.ref(hidden.untyped_storage())
    out = ops.cube(hidden)
    del hidden
    assert alive() is not None
    out.sum().backward()
    assert alive() is None


def test_a_saved_input_may_not_change(ops):
    x = randn(3, grad=True) + 1
    out = ops.cube(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_needs(ops):
    with RecordCalls() as recorded:
        ops.linear(randn(2, 3), randn(3, 4, grad=True), randn(4)).sum().backward()
        with torch.no_grad():
            ops.sine(randn(3, grad=True))
    _, backward, sine = recorded.calls
    assert [gradient is not None for gradient in backward.result] == [False, True, False]
    assert sine.result[1] is None


def test_unused_outputs_and_frozen_items_of_a_list(ops):
    xs, weights = [randn(2), randn(3, grad=True), randn(4, grad=True)], [randn(2, grad=True), randn(3), randn(4)]
    ops.products(xs, weights)[1].sum().backward()
    assert_close([xs[1].grad, xs[2].grad, weights[0].grad], [weights[1], xs[2] * 0, xs[0] * 0])
    assert gradcheck(lambda x: ops.sin_cos(x)[1], randn(3, grad=True))


def test_vmap_makes_one_call_only_where_that_is_the_same(ops):
    def calls(function, *args):
        with RecordCalls() as recorded:
            function(*args)
        return [call.op._opname for call in recorded.calls]

    x, weight = randn(3, 2), randn(2, 4)
    assert calls(torch.vmap(ops.linear, (0, None)), x, weight) == ["linear"]
    assert calls(torch.vmap(ops.linear), x, randn(3, 2, 4)) == ["linear"] * 3
    assert calls(torch.vmap(ops.cube), x) == ["cube"] * 3
    per_sample = torch.vmap(grad(lambda weight, x: ops.linear(x, weight).sum()), (None, 0))
    assert calls(per_sample, weight, x) == ["linear"] + ["linear_grad"] * 3
    for function in (per_sample, compiled(per_sample)):
        assert_close(function(weight, x), x[:, :, None].expand(3, 2, 4))
    assert torch.vmap(ops.cube)(randn(0, 2)).shape == (0, 2)


def any_rule_gradients(ops, rule, *, y_grad=True):
    assert ops.any_rule.set_grad(rule) is rule
    x, y = randn(3, grad=True), randn(3, grad=y_grad)
    ops.any_rule(x, torch.tensor([7]), y, 2.0).sum().backward()
    return x, y


def test_a_rule_is_wired_by_name(ops):
    seen = {}

    def rule(needs, scale, out, grad_out, *, y, tag, absent=5):
        seen.update(needs=needs, scale=scale, tag=tag.item(), absent=absent, out=out)
        return grad_out * y * scale, None

    x, y = any_rule_gradients(ops, rule, y_grad=False)
    assert_close([x.grad, seen.pop("out")], [2 * y, 2 * x * y])
    assert seen == {"needs": (True, False), "scale": 2.0, "tag": 7, "absent": 5}


def test_a_rule_with_an_unknown_name_is_refused_at_once(ops):
    with pytest.raises(
        fusedops.DeclarationError, match=r"`z` matches nothing.* x, tag, y, out, grad_out, scale, needs"
    ):
        ops.any_rule.set_grad(lambda z, grad_out: None)
    with pytest.raises(fusedops.DeclarationError, match="`slope` is a Saved output"):
        ops.sine.set_grad(lambda slope, grad_out: None)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda grad_out: grad_out, "each of the inputs x, y; it returned 1"),
        (lambda grad_out: (grad_out, None, grad_out), "each of the inputs x, y; it returned 3"),
        (
            lambda grad_out: (grad_out, grad_out.expand(2, 3)),
            r"`y` must be a tensor of shape \[3\], got shape \[2, 3\]",
        ),
        (lambda grad_out: (1.0, grad_out), "`x` must be a tensor"),
    ],
)
def test_a_rule_with_wrong_results_is_an_error(ops, rule, message):
    with pytest.raises(RuntimeError, match=f"any_rule: .*{message}"):
        any_rule_gradients(ops, rule)


def test_a_new_rule_reaches_compiled_code_but_not_recorded_graphs(ops):
    x, tag = randn(3, grad=True), torch.tensor([0])
    function = compiled(lambda x: ops.any_rule(x, tag, tag.double()))
    outputs = []
    for factor in (2, 3):
        ops.any_rule.set_grad(lambda grad_out, factor=factor: (factor * grad_out, None))
        outputs.append(ops.any_rule(x, tag, tag.double()))
        assert torch.autograd.grad(function(x).sum(), x)[0].tolist() == [factor] * 3
    assert torch.autograd.grad(outputs[0].sum(), x)[0].tolist() == [2] * 3

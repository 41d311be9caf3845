"""Forward mode and batched gradients, from a formula or a rule."""

import pytest
import torch
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp
from torch.testing import assert_close

from tests.sdk.libraries import features, formulas, randn
from tests.sdk.test_autograd import compiled


def on_a_copy(op):
    return lambda x: op(x.clone())


CUBES = {
    "rule": lambda: features().by_rule,
    "kernel_and_rule": lambda: features().kernel_and_rule,
    "formula": lambda: formulas().no_grad_kernel,
    "kernel_and_formula": lambda: formulas().grad_kernel,
    "two_kernels_and_formula": lambda: formulas().double_grad_kernel,
    "in_place": lambda: on_a_copy(formulas().in_place_),
}


@pytest.fixture(params=CUBES)
def cube(request):
    return CUBES[request.param]()


def through_duals(function, x, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent


def gradient_of(function, **options):
    return lambda x: torch.autograd.grad(function(x.requires_grad_()).sum(), x, **options)[0]


def total(function):
    return lambda x: function(x).sum()


WAYS = {
    "jvp": lambda f, x, v: jvp(f, (x,), (v,)),
    "jvp_without_grad": lambda f, x, v: torch.no_grad()(jvp)(f, (x,), (v,)),
    "duals": through_duals,
    "duals_without_grad": torch.no_grad()(through_duals),
    "jacfwd": lambda f, x, v: jacfwd(f)(x),
    "hessian": lambda f, x, v: hessian(total(f))(x),
    "hessian_without_grad": lambda f, x, v: torch.no_grad()(hessian(total(f)))(x),
    "forward_over_forward": lambda f, x, v: jacfwd(jacfwd(f))(x),
    "reverse_over_forward": lambda f, x, v: jacrev(jacfwd(f))(x),
    "third_order": lambda f, x, v: (jacfwd(hessian(total(f)))(x), jacrev(hessian(total(f)))(x)),
    "jvp_of_vmap": lambda f, x, v: jvp(torch.vmap(f), (x,), (v,)),
    "vmap_of_hessian": lambda f, x, v: torch.vmap(hessian(f))(x),
    "jvp_of_per_sample_gradients": lambda f, x, v: jvp(torch.vmap(grad(f)), (x,), (v,)),
    "duals_over_backward": lambda f, x, v: through_duals(gradient_of(f), x, v),
    "duals_over_func_grad": lambda f, x, v: through_duals(torch.vmap(grad(f)), x, v),
    "backward_over_duals": lambda f, x, v: gradient_of(lambda x: through_duals(f, x, v))(x),
    "vectorized_jacobian": lambda f, x, v: functional.jacobian(f, x, vectorize=True),
    "forward_jacobian": lambda f, x, v: functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
    "vectorized_hessian": lambda f, x, v: functional.hessian(total(f), x, vectorize=True),
    "forward_hessian": lambda f, x, v: functional.hessian(
        total(f), x, vectorize=True, outer_jacobian_strategy="forward-mode"
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_agrees_with_torch(cube, way):
    x, v = randn(3), randn(3)
    got, expected = (WAYS[way](lambda x, f=f: f(x.sin()).sin(), x.clone(), v) for f in (cube, lambda x: x**3))
    assert_close(got, expected)


@pytest.mark.parametrize("way", ["jvp", "hessian", "duals"])
def test_it_compiles(cube, way):
    x, v = randn(3), randn(3)
    assert_close(compiled(lambda x, v: WAYS[way](cube, x, v))(x, v), WAYS[way](lambda x: x**3, x, v))


def test_gradcheck(cube):
    x = randn(3, grad=True)
    assert gradcheck(cube, x, check_forward_ad=True, check_batched_grad=True, check_batched_forward_grad=True)
    assert gradgradcheck(cube, x, check_fwd_over_rev=True, check_batched_grad=True)


def test_lists_and_absent_inputs(ops):
    a, b, c = (randn(3, grad=True) for _ in range(3))
    for function in (
        lambda a, b, c: formulas().powers([a, b.detach(), b], c)[0] + [formulas().powers([a], c)[1]],
        lambda a, b, c: formulas().powers([a, b * c])[0],
        lambda a, b, c: ops.products_by_rule([a, b], [c, a]),
        lambda a, b, c: ops.products_by_rule([a, b * c]),
    ):
        expected = jacrev(function, (0, 1, 2))(a, b, c)
        assert_close(jacfwd(function, (0, 1, 2))(a, b, c), expected)


def test_a_rule_may_use_a_transform(ops):
    ops.any_rule.set_grad(lambda x, y, grad_out: torch.func.vjp(torch.mul, x, y)[1](grad_out))
    x, y, v = randn(3), randn(3), randn(3)
    assert_close(jvp(lambda x: ops.any_rule(x, torch.tensor(0), y), (x,), (v,))[1], v * y)


def test_a_tangent_is_not_its_inputs(ops):
    tangent = torch.ones(3)
    jvp(lambda x: ops.add(x, torch.ones(3)).mul_(2), (torch.ones(3),), (tangent,))
    assert tangent.tolist() == [1, 1, 1]


def test_duals_made_inside_func_grad(ops):
    x = randn(3)
    assert_close(grad(lambda x: through_duals(formulas().grad_kernel, x, torch.ones_like(x)).sum())(x), 6 * x)
    with pytest.raises(NotImplementedError, match=r"use torch\.func\.jvp there"):
        grad(lambda x: through_duals(ops.by_rule, x, torch.ones_like(x)).sum())(x)


def test_an_output_that_the_rule_does_not_read_is_an_error():
    op = formulas().powers_by_rule
    op.set_grad(lambda xs, grad_cubes: ([3 * x * x * g for x, g in zip(xs, grad_cubes, strict=True)], None))
    with pytest.raises(NotImplementedError, match="make its rule take grad_square"):
        jvp(lambda x: op([x], x), (randn(3),), (randn(3),))


def test_tangents_come_from_a_kernel_first(monkeypatch):
    op, x, v = formulas().no_grad_kernel, randn(3), randn(3)
    monkeypatch.setattr(op._operator.kernel, "tangent_kernel", lambda point, tangents: [tangents[0] * point.outputs[0]])
    assert_close([jvp(op, (x,), (v,))[1], through_duals(op, x, v)], [v * x**3] * 2)

"""In-place ops behave as torch's own."""

import pytest
import torch
from torch.testing import assert_close

from tests.sdk.libraries import randn


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_input_itself_is_modified_and_returned(ops, mode):
    base = randn(3, 4)
    view, expected, version = base[:, 1::2], base.clone(), base._version
    expected[:, 1::2] **= 3
    with mode():
        assert ops.cube_(view) is view
    assert_close(base, expected)
    assert base._version > version


@pytest.mark.parametrize("given", [True, False])
def test_list_and_optional_slots(ops, given):
    xs, y, z = [randn(2), randn(3, 2).T], randn(2) if given else None, randn(2)
    expected = [2 * x for x in xs], 2 * y if given else None, z**3
    new_xs, new_y, cubed = ops.double_all_(xs, y, z)
    assert new_xs[1] is xs[1] and new_y is y
    assert_close((xs, y, cubed), expected)


def test_an_input_that_overlaps_a_written_one_keeps_its_value(ops):
    x = randn(3)
    expected = x**3
    assert_close(ops.double_all_([x], None, x)[2], expected)


def test_a_leaf_is_refused_before_any_write(ops):
    first, leaf = randn(3), randn(3, grad=True)
    before = [first.clone(), leaf.detach().clone()]
    for target in (leaf, leaf[1:]):
        with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
            ops.double_all_([first, target], None, randn(2))
    assert_close([first, leaf.detach()], before, atol=0, rtol=0)
    with torch.no_grad():
        ops.cube_(leaf)
    assert_close(leaf.detach(), before[1] ** 3)


def test_torch_ops_refuses_a_leaf_too(ops):
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        torch.ops.fusedops_features.cube_(randn(3, grad=True))


@pytest.mark.parametrize("grad", [False, True])
def test_elements_that_share_memory_are_refused(ops, grad):
    with pytest.raises(RuntimeError, match="memory location"):
        ops.cube_((randn(1, grad=grad) + 1).expand(3))


def test_an_earlier_node_that_saved_the_input_notices(ops):
    x = randn(3)
    out = x * randn(3, grad=True)
    ops.cube_(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_an_in_place_grad_op_gets_a_private_copy(ops):
    x, upstream = randn(3, grad=True), randn(3)
    before = upstream.clone()
    ops.cube_(x.clone()).backward(upstream)
    assert torch.equal(upstream, before)
    assert_close(x.grad, 3 * x**2 * upstream)


@pytest.mark.parametrize("grad", [False, True])
def test_a_compiled_function_may_modify_its_input(ops, grad):
    leaf = randn(4, grad=grad)
    x = leaf.clone()
    torch.compile(lambda x: ops.cube_(x[1:]), fullgraph=True, backend="aot_eager")(x)
    expected = torch.cat([leaf[:1], leaf[1:] ** 3])
    assert_close(x, expected)
    if grad:
        assert_close(*(torch.autograd.grad(result.sum(), leaf) for result in (x, expected)))

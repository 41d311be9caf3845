"""In-place ops behave as torch's own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from fusedops.runtime.calling.overlap import overlapping_pair, overlaps_itself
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


@pytest.mark.parametrize("present", [True, False])
def test_list_and_optional_slots(ops, present):
    xs, y, z = [randn(2), randn(3, 2).T], randn(2) if present else None, randn(2)
    expected = [2 * x for x in xs], 2 * y if present else None, z**3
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


SHARING = {
    "the same": lambda x: (x, x),
    "the same, strided": lambda x: (x[:, ::2],) * 2,
    "transposed": lambda x: (x, x.T),
    "one element": lambda x: (x[1], x[:, 2]),
    "another dtype": lambda x: (x[0, :1], x.detach().view(torch.float32)[0, 1:2]),
    "another storage": lambda x: (x, torch.from_dlpack(x.detach())),
    "negated": lambda x: (x, torch._neg_view(x)),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("views", SHARING.values(), ids=SHARING)
def test_memory_in_two_written_slots_is_refused(ops, views, grad):
    x = randn(3, 4, grad=grad).clone()
    before, (a, b) = x.detach().clone(), views(x)
    for xs, y, names in [([a], b, r"`xs\[0\]` and `y`"), ([a, randn(2), b], None, r"`xs\[0\]` and `xs\[2\]`")]:
        for op in (ops.double_all_, torch.ops.fusedops_features.double_all_):
            with pytest.raises(RuntimeError, match=f"{names} are both written in place"):
                op(xs, y, randn(2))
    assert torch.equal(x, before)


def _compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


ROUTES = {"eager": lambda function: function, "compiled": _compiled, "vmap": torch.vmap}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("grad", [False, True])
def test_views_that_only_interleave_may_be_written_together(ops, route, grad):
    def double(x, shared):
        x = x.clone()
        ops.double_all_([x[..., ::2]], x[..., shared::2], x.sum())
        return x

    x = randn(3, 5, 4, grad=grad)
    assert_close(route(lambda x: double(x, 1))(x), 2 * x)
    with pytest.raises(RuntimeError, match="both written in place"):
        route(lambda x: double(x, 2))(x)


def test_a_traced_program_refuses_shared_memory_too(ops):
    program = make_fx(lambda x, y: ops.double_all_([x], y, torch.ones(2))[2])(randn(3), randn(3))
    with torch.inference_mode(), pytest.raises(RuntimeError, match="both written in place"):
        program(*[randn(3)] * 2)


@st.composite
def _views(draw, memory):
    typed = memory.view(draw(st.sampled_from([torch.uint8, torch.int16, torch.int32])))
    dims = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 13)), max_size=3))
    return typed.as_strided([size for size, _ in dims], [stride for _, stride in dims], draw(st.integers(0, 12)))


def _bytes_of(view):
    elements = torch.arange(200).as_strided(view.shape, view.stride(), view.storage_offset()).flatten().tolist()
    return [element * view.itemsize + byte for element in elements for byte in range(view.itemsize)]


@settings(max_examples=1000)
@given(st.data(), st.sampled_from(["cpu", "meta"]))
def test_overlap_is_exact(data, place):
    memory = torch.empty(800, dtype=torch.uint8, device=place)
    a, b = data.draw(_views(memory)), data.draw(_views(memory))
    assert overlaps_itself(a) == (len(set(_bytes_of(a))) < len(_bytes_of(a)))
    assert bool(overlapping_pair([a, b])) == bool(set(_bytes_of(a)) & set(_bytes_of(b)))


def _inference_tensor():
    with torch.inference_mode():
        return randn(3)


def _view_made_in(mode):
    base = randn(3, grad=True).clone()
    with mode():
        return base[:2]


UNUSUAL = {
    "inference": _inference_tensor,
    "view of an inference tensor": lambda: _inference_tensor()[1:],
    "view made in no_grad": lambda: _view_made_in(torch.no_grad),
    "view made in inference mode": lambda: _view_made_in(torch.inference_mode),
    "one of several views": lambda: randn(2, 3, grad=True).clone().unbind()[0],
    "negated": lambda: torch.randn(3, dtype=torch.complex128).conj().imag,
    "zero tensor": lambda: torch._efficientzerotensor(3, dtype=torch.float64),
    "copy on write": lambda: torch._lazy_clone(randn(3)),
    "empty and expanded": lambda: randn(1, 0).expand(3, 0),
    "expanded by one": lambda: randn(3).expand(1, 3),
    "scalar": randn,
    "diagonal": lambda: randn(3, 3).diagonal(),
    "channels last": lambda: randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
    "frozen parameter": lambda: torch.nn.Parameter(randn(3), requires_grad=False),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("make", UNUSUAL.values(), ids=UNUSUAL)
def test_an_unusual_tensor_is_taken_or_refused_as_torch_does(ops, make, grad, mode):
    x, first, z = make(), torch.ones(2), randn(grad=grad)
    before, theirs = x.detach().clone(), make()
    try:
        with mode():
            theirs.mul_(z)
    except RuntimeError:
        with mode(), pytest.raises(RuntimeError, match=r"`y` is written in place|ZeroTensors are immutable"):
            ops.double_all_([first], x, z)
        factor = 1
    else:
        with mode():
            ops.double_all_([first], x, z)
        factor = 2
    assert_close([x.detach().clone(), first.detach()], [factor * before, factor * torch.ones(2)])


def test_windows_that_overlap_are_refused(ops):
    with pytest.raises(RuntimeError, match="several of its elements share"):
        ops.cube_(randn(5).unfold(0, 3, 1))


def test_a_conjugated_tensor_is_written_through(ops):
    x = torch.randn(3, dtype=torch.complex128)
    expected = x - 2j  # its conjugate gains 2j
    ops.add_(x.conj(), torch.full_like(x, -2j).conj())
    assert_close(x, expected)

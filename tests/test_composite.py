"""The composite rules, against Paddle's recorded gradients and torch's autograd."""

import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes
from torch.testing import assert_close

from fusedops import composite
from tests.golden_files import TOLERANCE, golden_paths, load_golden
from tests.op_calls import RecordCalls

UNARY = {"tanh": torch.tanh, "exp": torch.exp, "sqrt": torch.sqrt}
BINARY = {"add": torch.add, "subtract": torch.sub, "multiply": torch.mul, "divide": torch.div}


def binary(function):
    def forward(x, y, axis=-1):
        rank = max(x.dim(), y.dim())
        if axis >= 0:
            x, y = (t if t.dim() == rank else t.reshape(t.shape + (1,) * (rank - axis - t.dim())) for t in (x, y))
        return function(x, y)

    return forward


def sum_(x, axis=(), keepdim=False, reduce_all=False):
    return x.sum(list(range(x.dim())) if reduce_all or not axis else axis, keepdim=keepdim)


def gather(x, index, axis=0):
    return x[(*[slice(None)] * (axis % x.dim()), index.flatten() if index.dim() else index)]


def slice_(x, axes, starts, ends, decrease_axis=()):
    bounds = {axis % x.dim(): slice(start, end) for axis, start, end in zip(axes, starts, ends, strict=True)}
    return x[tuple(bounds.get(axis, slice(None)) for axis in range(x.dim()))].squeeze(tuple(decrease_axis))


FORWARDS = {
    **UNARY,
    **{name: binary(function) for name, function in BINARY.items()},
    "sum": sum_,
    "expand": lambda x, shape: x.expand(shape),
    "gather": gather,
    "slice": slice_,
}


def forward(name, inputs, attrs):
    return FORWARDS[name](*inputs.values(), **attrs)


def apply_rule(name, available, rule=None):
    """Wires the rule's parameters by name, as set_grad does. Returns a list of gradients."""
    plain = getattr(composite, f"{name}_grad")
    wired = {key: value for key, value in available.items() if key in inspect.signature(plain).parameters}
    result = (rule or plain)(**wired)
    return list(result) if name in BINARY else [result]


def gradients_of(total, tensors):
    if not total.requires_grad:
        return [torch.zeros_like(tensor) for tensor in tensors]
    return list(torch.autograd.grad(total, tensors, materialize_grads=True, retain_graph=True))


@pytest.mark.parametrize("path", golden_paths("composite"), ids=lambda path: path.stem)
def test_golden(path):
    golden = load_golden(path)
    name = golden.attrs.pop("op")
    inputs = {key: golden.inputs[key] for key in ("x", "y", "index") if key in golden.inputs}
    leaves = {key: inputs[key].requires_grad_() for key in ("x", "y") if key in inputs}
    grad_out = golden.grad_out.requires_grad_()
    out = forward(name, inputs, golden.attrs)
    assert_close(out, golden.out, **TOLERANCE)

    first = dict(
        zip(leaves, apply_rule(name, {**inputs, **golden.attrs, "out": out, "grad_out": grad_out}), strict=True)
    )
    assert_close(first, golden.grads, **TOLERANCE)
    if "legacy" not in path.stem:
        total = sum((first[key] * golden.cotangents[key]).sum() for key in leaves)
        second = gradients_of(total, [*leaves.values(), grad_out])
        assert_close(dict(zip([*leaves, "grad_out"], second, strict=True)), golden.second_grads, **TOLERANCE)


def positive(shape, dtype=torch.float64):
    return (torch.rand(shape, dtype=dtype) + 0.5).requires_grad_()


def assert_matches_autograd(name, inputs, **attrs):
    """To second order."""
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    out = forward(name, inputs, attrs)
    grad_out = torch.randn(out.shape, dtype=out.dtype, requires_grad=True)
    actual = apply_rule(name, {**inputs, **attrs, "out": out, "grad_out": grad_out})
    expected = list(torch.autograd.grad(out, leaves, grad_out, create_graph=True))
    assert_close(actual, expected)
    totals = [sum(gradient.sin().real.sum() for gradient in gradients) for gradients in (actual, expected)]
    assert_close(*(gradients_of(total, [*leaves, grad_out]) for total in totals))


shapes = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
shapes_with_axes = array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=4)
dtypes = st.sampled_from([torch.float64, torch.complex128])
examples = settings(max_examples=60)


def draw_axes(data, rank):
    axes = data.draw(st.lists(st.integers(0, rank - 1), unique=True)) if rank else []
    return [axis - rank * data.draw(st.booleans()) for axis in axes]


@pytest.mark.parametrize("name", UNARY)
@settings(max_examples=15)
@given(shapes, dtypes)
def test_unary(name, shape, dtype):
    assert_matches_autograd(name, {"x": positive(shape, dtype)})


@pytest.mark.parametrize("name", BINARY)
@examples
@given(mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=4), dtypes, dtypes)
def test_broadcasting(name, pair, x_dtype, y_dtype):
    x_shape, y_shape = pair.input_shapes
    assert_matches_autograd(name, {"x": positive(x_shape, x_dtype), "y": positive(y_shape, y_dtype)})


@examples
@given(st.sampled_from(list(BINARY)), shapes_with_axes, st.data())
def test_legacy_axis(name, shape, data):
    axis = data.draw(st.integers(0, len(shape) - 1))
    lower = [
        data.draw(st.sampled_from([1, size])) for size in shape[axis : data.draw(st.integers(axis + 1, len(shape)))]
    ]
    x, y = data.draw(st.permutations([positive(shape), positive(lower)]))
    assert_matches_autograd(name, {"x": x, "y": y}, axis=axis)


@examples
@given(shapes, st.booleans(), st.booleans(), st.data())
def test_sum(shape, keepdim, reduce_all, data):
    axis = draw_axes(data, len(shape))
    assert_matches_autograd("sum", {"x": positive(shape)}, axis=axis, keepdim=keepdim, reduce_all=reduce_all)


@examples
@given(shapes, shapes, st.data())
def test_expand(leading, shape, data):
    sizes = [data.draw(st.integers(-1, 3) if size == 1 else st.sampled_from([-1, size])) for size in shape]
    assert_matches_autograd("expand", {"x": positive(shape)}, shape=[*leading, *sizes])


@examples
@given(array_shapes(max_dims=4, max_side=4), st.sampled_from([torch.int32, torch.int64]), st.data())
def test_gather(shape, dtype, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    index = torch.tensor(data.draw(st.lists(st.integers(-shape[axis], shape[axis] - 1), max_size=6)), dtype=dtype)
    index = data.draw(st.sampled_from([index, index[:, None], *index[:1]]))
    assert_matches_autograd("gather", {"x": positive(shape), "index": index}, axis=axis)


@settings(max_examples=150)
@given(shapes_with_axes, st.data())
def test_slice(shape, data):
    axes = draw_axes(data, len(shape))
    bounds = st.lists(st.integers(-6, 6) | st.just(2**63 - 1), min_size=len(axes), max_size=len(axes))
    starts, ends = data.draw(bounds), data.draw(bounds)
    single = [
        axis for axis, *ends_of in zip(axes, starts, ends, strict=True) if len(range(shape[axis])[slice(*ends_of)]) == 1
    ]
    dropped = [axis for axis in single if data.draw(st.booleans())]
    assert_matches_autograd("slice", {"x": positive(shape)}, axes=axes, starts=starts, ends=ends, decrease_axis=dropped)


class RecordEverything(RecordCalls):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append(op)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", BINARY)
def test_a_gradient_that_is_not_needed_is_not_computed(name):
    x, y = positive((2, 3)), positive((3,))
    available = {"x": x, "y": y, "out": BINARY[name](x, y), "grad_out": positive((2, 3))}
    both = apply_rule(name, available)
    assert_close(apply_rule(name, available | {"needs": (True, False)}), [both[0], None])
    assert_close(apply_rule(name, available | {"needs": (False, True)}), [None, both[1]])
    with RecordEverything() as recorded:
        assert apply_rule(name, available | {"needs": (False, False)}) == [None, None]
    assert recorded.calls == []


def test_edges():
    one, zero = torch.ones(2), torch.zeros(2)
    assert_close(
        composite.sqrt_grad(zero, torch.tensor([1.0, 0])), torch.tensor([torch.inf, torch.nan]), equal_nan=True
    )
    assert_close(composite.divide_grad(1e30 * one, 1e30 * one, one, one)[1], -1e-30 * one, atol=0, rtol=1e-6)
    assert composite.sum_grad(one.bfloat16(), torch.ones(())).dtype == torch.bfloat16
    assert composite.sum_grad(torch.ones(2, 3), torch.tensor([1.0, 2]), axis=1).tolist() == [[1] * 3, [2] * 3]
    assert composite.unbroadcast(one, (2,)).tolist() == [1, 1]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: composite.gather_grad(x, torch.tensor([2]), x[:1]),
        lambda x: composite.gather_grad(x, torch.tensor([-3]), x[:1]),
        lambda x: composite.gather_grad(x, torch.zeros(1, 2).long(), x),
        lambda x: composite.sum_grad(x, x[0], axis=[2]),
        lambda x: composite.slice_grad(x, x, [0, 1], [0], [2]),
        lambda x: composite.add_grad(x, x[0], x, axis=2),
        lambda x: composite.unbroadcast(x, (2,)),
    ],
)
def test_wrong_arguments_are_errors(call):
    with pytest.raises((IndexError, RuntimeError, ValueError), match=r"index|axis|axes|size"):
        call(torch.ones(2, 3))


COMPILED_CASES = [
    *((name, None, {}) for name in UNARY),
    *((name, "y", {}) for name in BINARY),
    ("multiply", "y", {"axis": 1}),
    ("sum", None, {"axis": [-1, 0]}),
    ("expand", None, {"shape": [2, -1, -1, -1]}),
    ("gather", "index", {"axis": -2}),
    ("slice", None, {"axes": [0, -1, 1], "starts": [1, -2, 1], "ends": [2**63 - 1, -1, -1], "decrease_axis": [2]}),
]


@pytest.mark.parametrize(("name", "second", "attrs"), COMPILED_CASES, ids=[case[0] for case in COMPILED_CASES])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiles_once_for_every_size(name, second, attrs):
    torch.compiler.reset()
    rule = torch.compile(getattr(composite, f"{name}_grad"), fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(5, 9, 11), (6, 12, 8)]:
        seconds = {"y": positive((shape[1], 1)), "index": torch.tensor([0, -1, 0])}
        inputs = {"x": positive(shape)} | ({second: seconds[second]} if second else {})
        inputs = {key: tensor.detach() for key, tensor in inputs.items()}
        out = forward(name, inputs, attrs).contiguous().clone()
        available = {**inputs, **attrs, "out": out, "grad_out": torch.randn_like(out)}
        assert_close(apply_rule(name, available, rule), apply_rule(name, available))

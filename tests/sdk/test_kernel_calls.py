"""Shapes and dtypes, what a kernel may assume, and autocast."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils import flop_counter

from tests.sdk.libraries import randn


def shaped_inputs(device, dtype=torch.bfloat16, **changes):
    inputs = {
        "x": torch.zeros(3, 4, 2, 10, dtype=dtype),
        "y": torch.zeros(4, 2, 5, dtype=dtype),
        "index": torch.zeros(3, dtype=torch.int64),
        "mask": torch.zeros(2, dtype=torch.bool),
        "total": torch.zeros((), dtype=torch.promote_types(dtype, torch.float32)),
    }
    return {name: tensor.to(device) for name, tensor in (inputs | changes).items()}


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize(("dtype", "wide"), [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)])
def test_outputs_follow_the_declaration(ops, place, dtype, wide):
    out = ops.shaped(**shaped_inputs(place, dtype), times=3)
    assert (out.shape, out.dtype, out.device.type) == ((10, 4, 2, 3), wide, place)


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("x", (2, 4, 2, 10), torch.bfloat16),
        ("x", (3, 4, 2, 11), torch.bfloat16),
        ("x", (3,), torch.bfloat16),
        ("y", (4, 3, 5), torch.bfloat16),
        ("y", (2, 5), torch.bfloat16),
        ("y", (4, 2, 5), torch.float32),
        ("index", (3,), torch.int32),
        ("mask", (3,), torch.bool),
        ("total", (), torch.bfloat16),
        ("total", (1,), torch.float32),
    ],
)
def test_inputs_are_checked(ops, place, name, shape, dtype):
    with torch.inference_mode(), pytest.raises(RuntimeError, match=f"shaped: `{name}` must have"):
        ops.shaped(**shaped_inputs(place, **{name: torch.zeros(shape, dtype=dtype)}))


def test_devices(ops):
    with pytest.raises(RuntimeError, match="`weight` must be on meta"):
        ops.linear(randn(2, 2).to("meta"), randn(2, 2))
    assert ops.host_scale(randn(2).to("meta"), randn()).is_meta


def test_an_output_may_not_contradict_its_shape(ops):
    with pytest.raises(RuntimeError, match=r"output `out` must have shape \[N\] with N = 3, got \[1\]"):
        ops.breaks_declared(randn(3))


def test_the_default_shape_binds_only_compiled_code(ops):
    assert ops.breaks_default(randn(3)).shape == (1,)
    with pytest.raises(RuntimeError, match="declare its shape, or call set_infer"):
        torch.compile(ops.breaks_default, fullgraph=True, backend="aot_eager")(randn(3))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_inputs_are_contiguous_unless_strided(ops, mode):
    with mode():
        assert ops.strides(randn(2, 3).T).tolist() == [2, 1]
        assert ops.own_strides(randn(2, 3).T).tolist() == [1, 3]
        x = randn(3)
        assert_close(ops.cube(torch._neg_view(x)), -(x**3))


def test_outputs_are_fresh_and_contiguous(ops):
    x = randn(2, 3)
    same, turned = ops.aliases(x)
    assert torch.equal(same, x) and same.data_ptr() != x.data_ptr()
    assert_close(turned, x.T**3)
    assert turned.is_contiguous()


@pytest.mark.parametrize(
    ("how", "text"),
    [("check", "checked 3 elements"), ("logic", "a logic error"), ("thread", "in a thread"), ("", "`out` undefined")],
)
def test_an_exception_keeps_its_text(ops, how, text):
    with pytest.raises((RuntimeError, ValueError), match=text):
        ops.fails(randn(3), how)


def test_autocast(ops):
    x, weight = torch.randn(2, 3, requires_grad=True), torch.randn(3, 4)
    with torch.autocast("cpu", torch.bfloat16):
        out = ops.linear(x, weight)
        assert ops.linear(x.double(), weight.double()).dtype == torch.float64
        assert ops.host_scale(out, randn()).dtype == torch.float32
        assert ops.cube(x).dtype == torch.float32
    assert out.dtype == torch.bfloat16
    out.sum().backward()
    assert_close(x.grad, weight.bfloat16().float().sum(1).expand(2, 3), atol=0, rtol=2**-8)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_flop_formula_counts_each_call_once(ops, monkeypatch, mode):
    public = torch.ops.fusedops_features
    monkeypatch.setattr(flop_counter, "flop_registry", dict(flop_counter.flop_registry))
    flop_counter.register_flop_formula(public.linear)(lambda x, weight, bias, out_shape: 2 * x[1] * out_shape.numel())
    x, weight = randn(2, 3, grad=True), randn(3, 4)
    with (
        mode(),
        flop_counter.FlopCounterMode(display=False, custom_mapping={public.cube_: lambda x, **_: 5}) as counter,
    ):
        ops.linear(x, weight)
        public.linear(x, weight, randn(4))
        ops.cube_(randn(3))
        ops.cube(x)
    assert counter.get_flop_counts()["Global"] == {public.linear: 2 * 48, public.cube_: 5}


def test_whatever_watches_the_dispatcher_sees_the_op(ops):
    """A plain call takes a short cut, which none of these may."""
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    class Subclass(torch.Tensor):
        pass

    x, other = randn(3, grad=True), randn(3)
    with Mode():
        ops.cube(x)
    assert any("cube" in name for name in seen)
    assert type(ops.cube(x.as_subclass(Subclass))) is Subclass
    assert_close(make_fx(lambda x: ops.cube(x))(x)(other), other**3)
    with torch.profiler.profile() as profile:
        ops.cube(x)
    assert any(event.name.endswith("::cube") for event in profile.events())

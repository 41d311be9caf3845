"""Required, optional and ScalarType attributes, the dtype switches, and channels_last, by each route to a kernel."""

import inspect
import io

import pytest
import torch
from torch.testing import assert_close

from fusedops import define
from fusedops.cli import main
from fusedops.testing import check_op
from tests.sdk.libraries import load_plugin, randn
from tests.torchscript import needs_torchscript


@pytest.fixture(scope="module")
def ops():
    return load_plugin("options")


def exported(function, x):
    module = torch.nn.Module()
    module.forward = function
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, (x,)).run_decompositions(), file)
    return torch.export.load(file).module()


@pytest.fixture(
    params=["eager", "torch.ops", "compile", "export", pytest.param("trace", marks=needs_torchscript), "vmap"]
)
def call(request, ops):
    def run(name, x, *args, **kwargs):
        op = getattr(torch.ops.fusedops_options if request.param == "torch.ops" else ops, name)

        def function(x):
            return op(x, *args, **kwargs)

        torch.compiler.reset()
        return {
            "eager": lambda: [function(x) for _ in range(3)][-1],  # later calls take a shorter way
            "torch.ops": lambda: function(x),
            "compile": lambda: torch.compile(function, fullgraph=True, backend="aot_eager")(x),
            "export": lambda: exported(function, x)(x),
            "trace": lambda: torch.jit.trace(function, x, check_trace=False)(x),
            "vmap": lambda: torch.vmap(function)(x[None])[0],
        }[request.param]()

    return run


def test_a_required_attribute_comes_by_position_or_by_name(call):
    x = randn(3)
    assert_close(call("scale", x, 3), 3 * x)
    assert_close(call("affine", x, times=2), 2 * x + 0.5)
    assert_close(call("affine", x, None, 1.0, 0), 0 * x + 1)


def test_a_forgotten_attribute_is_an_error(ops):
    x = randn(3)
    for op in (ops.scale, ops.affine, torch.ops.fusedops_options.scale, torch.ops.fusedops_options.affine):
        op(x, times=1)
        for _ in range(2):
            with pytest.raises((TypeError, RuntimeError), match=r"missing.*argument .times"):
                op(x)
        with pytest.raises((TypeError, RuntimeError), match="times"):
            op(x, times=None)
    with pytest.raises(TypeError, match="missing the argument `times`"):
        ops.affine(x, x, 1.0)


def test_signatures(ops, capsys):
    assert "shift: float = 0.5, *, times: int)" in str(inspect.signature(ops.affine))
    assert "(x: torch.Tensor, times: int)" in str(inspect.signature(ops.scale))
    assert (
        "Required(times: int)" in ops.scale.__doc__ and "dtype: ScalarType = float32) -> out: dtype" in ops.cast.__doc__
    )
    assert main(["stub", str(ops.path)]) == 0
    stub = capsys.readouterr().out
    exec(stub, {})
    assert (
        "dtype: torch.dtype = torch.float32" in stub and "larges: collections.abc.Sequence[int] | None = None" in stub
    )


def test_optional_attributes(call):
    x = randn()
    assert call("echo", x).tolist() == [-9, -9, 4, -9, -9, -9, -9]
    assert call("echo", x, False, 0, None, 0, "", ()).tolist() == [0, 0, -9, 0, 0, 0, -9]
    assert call("echo", x, True, -2, 2**40, 0.25, "é", [5, 6, 7]).tolist() == [1, -2, 2**40, 0.25, 2, 3, -9]


def test_an_optional_list_of_texts(ops):
    """Apart, since torch.jit.trace takes no list of texts."""
    for op in (ops.echo, torch.ops.fusedops_options.echo):
        assert op(randn(), texts=["a", "b"])[-1] == 2


def test_wrong_values(ops):
    for name, value in [("small", 2**31), ("small", 1.0), ("flag", 0), ("larges", [None])]:
        with pytest.raises((TypeError, OverflowError), match=f"`{name}`"):
            ops.echo(randn(), **{name: value})
    for value in (None, 6, "float32"):
        with pytest.raises(TypeError, match="`dtype` must be ScalarType"):
            ops.cast(randn(), value)
    with pytest.raises(RuntimeError, match="output `out` must have dtype float16, got float64"):
        ops.never_cast(randn(), torch.float16)


def test_an_output_takes_its_dtype_from_an_attribute(call):
    x = randn(3)
    assert_close(call("cast", x), x.float())
    assert_close(call("cast", x, torch.bfloat16), x.bfloat16())
    assert_close(call("maybe_cast", x), x)
    assert_close(call("maybe_cast", x, into=torch.float16), x.half())


def test_tracing_knows_that_dtype_and_it_trains(ops):
    x = torch.empty(3, dtype=torch.float64, device="meta")
    results = ops.cast(x), ops.maybe_cast(x), ops.maybe_cast(x, torch.float16)
    assert [each.dtype for each in results] == [torch.float32, torch.float64, torch.float16]
    x = randn(3, grad=True)
    assert_close(torch.autograd.grad(ops.cast(x, torch.float16).sum(), x)[0], torch.ones_like(x))


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("integral", "int64, int32, int16, int8 or uint8"),
        ("complex", "complex128 or complex64"),
        ("wide", "float64 or float32"),
        ("listed", "float16, int32 or complex64"),
    ],
)
def test_each_switch_takes_its_dtypes_and_names_them(ops, family, names):
    for name in names.replace(" or", ",").split(", "):
        dtype = getattr(torch, name)
        x = torch.tensor([2 + 1j, 11] if dtype.is_complex else [2, 11], dtype=dtype)
        assert_close(ops.square(x, family), x * x)
    with pytest.raises(RuntimeError, match=f"^square: the dtype must be {names}, got bfloat16"):
        ops.square(torch.ones(1, dtype=torch.bfloat16), family)


def channels_last(*shape):
    return randn(*shape).contiguous(memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d)


@pytest.mark.parametrize(
    ("make", "is_kept"),
    [
        (lambda: channels_last(2, 3, 4, 5), True),
        (lambda: channels_last(1, 3, 4, 1, 5), True),
        (lambda: channels_last(2, 1, 4, 5), False),
        (lambda: channels_last(0, 3, 4, 5), False),
        (lambda: channels_last(2, 3, 4, 6)[..., ::2], False),
        (lambda: randn(2, 3, 4, 5), False),
        (lambda: randn(2, 4, 3).mT, False),
    ],
)
def test_outputs_keep_channels_last_as_tracing_expects(ops, make, is_kept):
    x = make()
    *rows, address = ops.top_row(x)
    assert rows[0].data_ptr() == address.item(), "what the kernel laid out well is not copied"
    on_meta = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    outputs, traced = [*rows, ops.same(x)], [*ops.top_row(on_meta)[:2], ops.same(on_meta)]
    for out, model, expected in zip(outputs, traced, [x[:, :, :1], x[:, :, :1], x], strict=True):
        assert torch.equal(out, expected) and (out.data_ptr() != x.data_ptr() or not x.numel())
        assert all((each.movedim(1, -1) if is_kept else each).is_contiguous() for each in (out, model))


def test_channels_last_in_compiled_code(ops):
    """Inductor asserts the strides that it traced."""
    torch.compiler.reset()
    compiled = torch.compile(ops.same, fullgraph=True, dynamic=True)
    for x in (channels_last(2, 3, 4, 5), randn(2, 3, 4, 5)):
        out = compiled(x)
        assert torch.equal(out, x) and out.stride() == x.stride()


def test_check_op_accepts_them(ops):
    check_op(ops.same, channels_last(2, 3, 2, 2).requires_grad_(), reference=torch.clone)


def test_python_kernels_take_these_attributes_too():
    op = define(
        "fusedops_python::weighted",
        inputs=["x"],
        outputs=["out: into"],
        attrs=["Required(times: int)", "skipped: std::optional<std::vector<int>>", "into: std::optional<ScalarType>"],
        cpu=lambda x, times, skipped, into: (x * (times if skipped is None else 0)).to(into),
    )
    op.set_grad(lambda x, grad_out, times, into: (grad_out * times).to(x.dtype))
    x = randn(3, grad=True)
    torch.compiler.reset()
    for function in (op, torch.compile(op, fullgraph=True, backend="aot_eager")):
        assert_close(function(x, 2), 2 * x)
        assert_close(function(x, 2, []), 0 * x)
        out = function(x, 2, into=torch.float16)
        assert_close((out, *torch.autograd.grad(out.sum(), x)), ((2 * x).half(), torch.full_like(x, 2)))
    with pytest.raises(TypeError, match="missing the argument `times`"):
        op(x)
    wrong = define(
        "fusedops_python::uncast", inputs=["x"], outputs=["out: to"], attrs=["to: ScalarType"], cpu=lambda x, to: -x
    )
    with pytest.raises(RuntimeError, match="output `out` must have dtype float32, got float64"):
        wrong(x.detach())


@pytest.mark.parametrize("kernel", [lambda x: x.contiguous(), lambda x: x, lambda x: x.clone()])
def test_python_kernels_keep_channels_last(ops, kernel):
    op = define(
        "fusedops_python::same", inputs=["x"], outputs=["out"], strided=True, keep_channels_last=True, cpu=kernel
    )
    for x in (
        channels_last(2, 3, 4, 5),
        channels_last(2, 3, 4, 5, 6),
        channels_last(2, 3, 4, 6)[..., ::2],
        randn(2, 3),
    ):
        out = op(x)
        assert torch.equal(out, x) and out.data_ptr() != x.data_ptr() and out.stride() == ops.same(x).stride()

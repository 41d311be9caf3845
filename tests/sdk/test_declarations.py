"""Wrong declarations, and what a right one gives its author."""

import inspect
import math
import pydoc
import re

import pytest
import torch

import fusedops
from fusedops.build import backends
from fusedops.ops import _builtin, _sources
from fusedops.runtime.loading.lazy import manifest_of
from fusedops.runtime.stored.binary import open_binary
from tests.sdk.libraries import PLUGINS, load_plugin, randn

WRONG = [
    pytest.param(match[1], number, match[2], id=match[1])
    for number, line in enumerate((PLUGINS / "wrong.cpp").read_text().splitlines(), 1)
    if (match := re.fullmatch(r"\w+\((\w+)\).*;  // (.*)", line))
]


@pytest.mark.parametrize(("name", "line", "message"), WRONG)
def test_a_wrong_declaration_is_refused_with_its_place(name, line, message):
    with pytest.raises(fusedops.DeclarationError, match=re.escape(message)) as caught:
        load_plugin("wrong", only=[name])
    assert f"{PLUGINS / 'wrong.cpp'}:{line}: " in str(caught.value)
    assert (caught.value.file, caught.value.line) == (str(PLUGINS / "wrong.cpp"), line)


def test_the_widest_op_trains(ops):
    inputs = [randn(2, grad=True) for _ in range(62)]
    out = ops.widest(*inputs)
    assert torch.equal(out, inputs[-1])
    assert torch.autograd.grad(out.sum(), inputs[-1])[0].tolist() == [1, 1]


def test_an_op_loads_without_the_cuda_kernel_that_was_left_out(monkeypatch):
    monkeypatch.setattr(fusedops.build.cuda, "is_wanted", lambda: False)
    source = '#include <fusedops/extension.h>\nFUSEDOPS_OP(f).Inputs({"x"}).Outputs({"out"});'
    built = fusedops.load_inline("gpu_only", source, "not compiled", extra_cflags=["-O0"])
    op = fusedops.load_library(built.path).f
    assert op(torch.empty(3, device="meta")).shape == (3,)
    with pytest.raises(NotImplementedError, match="no kernel for cpu"):
        op(randn(3))


def test_a_failed_load_registers_nothing():
    for only in (None, ["right", "unknown_type"], ["right", "no_kernel"], ["right", "too_wide_a_grad"]):
        with pytest.raises(fusedops.DeclarationError):
            load_plugin("wrong", only=only)
    assert not hasattr(torch.ops.fusedops_wrong, "right")


@pytest.mark.parametrize("name", _sources.operator_names())
def test_the_manifest_of_a_built_in_is_true(name):
    binary = open_binary(_builtin.library_path(name, backends.default_backend("cpu")))
    assert manifest_of(binary) == _builtin._builtins[name].manifest, "run scripts/update_manifests.py"


def test_meta_and_help(ops):
    meta = ops.linear.meta
    assert [(slot.name, slot.optional) for slot in meta.inputs] == [("x", False), ("weight", False), ("bias", True)]
    assert [slot.name for slot in meta.grad.outputs] == ["Grad(x)", "Grad(weight)", "Grad(bias)"]
    assert list(inspect.signature(ops.linear).parameters) == ["x", "weight", "bias"]
    assert "times: int = 2" in pydoc.render_doc(ops.shaped, renderer=pydoc.plaintext)
    with pytest.raises(AttributeError, match=r"no op 'cubes'; its ops are .*cube"):
        _ = ops.cubes


DEFAULTS = [1, -3, 2**32, 0.5, -math.inf, *'a"é'.encode(), 1, 2, 3, 1.5, 1e-5, 2, *b"a,bc"]


@pytest.mark.parametrize("through", ["function", "torch.ops", "compile"])
def test_every_attribute_type_reaches_the_kernel(ops, through):
    def run(name, *args, **kwargs):
        op = getattr(torch.ops.fusedops_features if through == "torch.ops" else ops, name)
        if through == "compile":
            return torch.compile(lambda x: op(x, *args, **kwargs), fullgraph=True, backend="aot_eager")(
                randn()
            ).tolist()
        return op(randn(), *args, **kwargs).tolist()

    assert run("echo") == [0, 1, 1, 1, 1]
    assert run("echo_defaults") == DEFAULTS
    given = run("echo", True, 4, 2**40, 3, 0.1, "é", (5,), [6, 7], texts=["x", "y"], reals=[1], singles=[0.25])
    assert given == [1, 4, 2**40, 3, 0.1, *"é".encode(), 5, 6, 7, 0.25, 1, *b"xy"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("flag", 1), ("small", 1.0), ("small", True), ("small", 2**31), ("large", 2**63), ("real", "1")),
        *(("real", None), ("text", b"a"), ("smalls", 1), ("smalls", [2**31]), ("texts", "ab"), ("reals", ["a"])),
    ],
)
def test_a_wrong_value_names_the_attribute(ops, name, value):
    with pytest.raises((TypeError, OverflowError), match=f"`{name}`"):
        ops.echo(randn(), **{name: value})


def test_torch_ops_checks_the_range_of_an_int_too(ops):
    with pytest.raises(RuntimeError, match="`small` must fit"):
        torch.ops.fusedops_features.echo(randn(), small=2**31)


def test_wrong_calls(ops):
    x = randn(2, 2)
    for call, message in [
        (lambda: ops.linear(x), "missing the argument `weight`"),
        (lambda: ops.linear(x, x, x, x), "at most 3 arguments"),
        (lambda: ops.linear(x, x, x=x), "`x` both by position and by name"),
        (lambda: ops.linear(x, x, scale=1), "no argument `scale`; its arguments are x, weight, bias"),
        (lambda: ops.linear(x, None), "`weight` must be a tensor, got None"),
        (lambda: ops.linear(x, [1.0]), "`weight` must be a tensor, got list"),
        (lambda: ops.linear(x, x, 1.0), "`bias` must be a tensor, got float"),
        (lambda: ops.maybe(x=x), "missing the argument `y`"),
        (lambda: ops.products(x), "`xs` must be a list of tensors"),
        (lambda: ops.products([x, None]), "`xs` must hold tensors"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match="`xs` holds no tensor"):
        ops.products([])
    with pytest.raises(NotImplementedError, match="`x` must be a dense tensor"):
        ops.cube(x.to_sparse())


def test_names_that_torch_uses_are_free(ops):
    x = randn(2)
    assert torch.equal(ops.awkward(self=x, Tensor=x, int=1, str=2.0), x * x)

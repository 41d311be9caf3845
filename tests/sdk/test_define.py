"""An op whose kernels are Python functions passes the tests of a C++ one, and some of its own."""

import dataclasses
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from fusedops import DeclarationError, define
from fusedops.testing import check_op
from tests.sdk import slot_cases, test_in_place, test_kernel_calls, test_torch_features
from tests.sdk.libraries import features, finish, formulas, randn, start_python
from tests.sdk.python_ops import CUBE_GRAD, DECLARATIONS, cube, cube_grad, keywords, python_ops
from tests.sdk.test_formulas import kernels_run_by
from tests.sdk.test_stored import Holder
from tests.torchscript import HAS_TORCHSCRIPT


@pytest.fixture
def ops(monkeypatch):
    monkeypatch.setattr(slot_cases, "features", python_ops)
    return python_ops()


pytestmark = pytest.mark.usefixtures("ops")

test_eager = test_torch_features.test_eager
test_inference_mode = test_torch_features.test_inference_mode
test_checkpoint = test_torch_features.test_checkpoint
test_tensors_without_data = test_torch_features.test_tensors_without_data
test_func_transforms = test_torch_features.test_func_transforms
test_outputs_follow_the_declaration = test_kernel_calls.test_outputs_follow_the_declaration
test_inputs_are_checked = test_kernel_calls.test_inputs_are_checked
test_an_output_may_not_contradict_its_shape = test_kernel_calls.test_an_output_may_not_contradict_its_shape
test_the_default_shape_binds_only_compiled_code = test_kernel_calls.test_the_default_shape_binds_only_compiled_code
test_inputs_are_contiguous_unless_strided = test_kernel_calls.test_inputs_are_contiguous_unless_strided
test_outputs_are_fresh_and_contiguous = test_kernel_calls.test_outputs_are_fresh_and_contiguous
test_autocast = test_kernel_calls.test_autocast
test_whatever_watches_the_dispatcher_sees_the_op = test_kernel_calls.test_whatever_watches_the_dispatcher_sees_the_op
test_the_input_itself_is_modified = test_in_place.test_the_input_itself_is_modified_and_returned
test_list_and_optional_slots_in_place = test_in_place.test_list_and_optional_slots
test_an_overlapping_input_keeps_its_value = test_in_place.test_an_input_that_overlaps_a_written_one_keeps_its_value
test_elements_that_share_memory_are_refused = test_in_place.test_elements_that_share_memory_are_refused
test_an_in_place_grad_op_gets_a_private_copy = test_in_place.test_an_in_place_grad_op_gets_a_private_copy
test_a_compiled_function_may_modify_its_input = test_in_place.test_a_compiled_function_may_modify_its_input


def scratch_op(*args, **others):
    return define("fusedops_python::scratch", **keywords(*args, **others))


@pytest.mark.parametrize("name", DECLARATIONS)
def test_it_is_the_declaration_that_cpp_makes(ops, name):
    ours, theirs = (
        [dataclasses.replace(meta, kernels=(), grad=None) for meta in getattr(each, name).meta.chain()]
        for each in (ops, features())
    )
    assert ours == theirs


def test_check_op_passes(ops):
    check_op(ops.cube, randn(2, 3), reference=lambda x: x**3)


def test_forward_mode(ops):
    x = randn(3)
    assert_close(torch.func.hessian(lambda x: ops.kernel_and_rule(x).sum())(x), torch.diag(6 * x))


def test_the_checks_hold_through_torch_ops_after_a_call_has_passed():
    scratch_op("x: [count]", "out", lambda x, count: x * count, attrs=["count: int"])
    op, x = torch.ops.fusedops_python.scratch, randn(3)
    assert_close(op(x, 3), 3 * x)
    with pytest.raises(RuntimeError, match=r"`x` must have shape \[count\] with count = 2"):
        op(x, 2)
    with pytest.raises(RuntimeError, match="`count` must fit in a 32-bit int"):
        op(x, 2**31)
    with pytest.raises(NotImplementedError, match="`x` must be a dense tensor"):
        op(x.to_sparse(), 3)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="its storage was freed"):
        op(x, 3)


@pytest.mark.parametrize(
    ("outputs", "kernel", "message"),
    [
        ("out", lambda x: x.numpy(), "must return a tensor for `out`, got ndarray"),
        ("out", lambda x: None, "must return a tensor for `out`, got NoneType"),
        ("Vec(out)", lambda x: x, "must return a list of tensors for `out`, got Tensor"),
        ("a; b", lambda x: x, "must return a, b, got Tensor"),
        ("a; b", lambda x: (x, x, x), "must return a, b, got 3 values"),
        ("out: [N]", lambda x: x.float(), "output `out` must have dtype float64, got float32"),
        ("out", lambda x: x.to("meta"), "output `out` must be on cpu"),
    ],
)
def test_wrong_results(outputs, kernel, message):
    with pytest.raises(RuntimeError, match=f"scratch: .*{message}"):
        scratch_op("x: [N]", outputs, kernel)(randn(2))


@pytest.mark.parametrize("read", ["x; Grad(out)", "out; Grad(out)"])
def test_a_gradient_must_be_like_its_input(read):
    op = scratch_op("x", "out", cube, grad=keywords(read, "Grad(x)", lambda x, grad_out: x[:1]))
    with pytest.raises(RuntimeError, match=r"`Grad\(x\)` must be float64\[3\] like its input, got float64\[1\]"):
        op(randn(3, grad=True)).sum().backward()


def test_the_gradient_of_a_strided_input_has_its_layout():
    grad = keywords("x; Grad(out)", "Grad(x)", lambda x, grad_out: cube_grad(x, grad_out).contiguous())
    x = randn(2, 3, grad=True).T
    (gradient,) = torch.autograd.grad(scratch_op("x", "out", cube, strided=["x"], grad=grad)(x).sum(), x)
    assert_close(gradient, 3 * x * x, check_stride=True)


def test_a_kernel_may_call_an_op_and_return_a_view(ops):
    with torch.no_grad():
        out = scratch_op("x", "out", lambda x: ops.cube(ops.cube(x)).view(-1))(torch.full((2,), 2.0))
    assert out.mul_(torch.ones(2, requires_grad=True)).tolist() == [512, 512]


def test_an_exception_stays_as_it_is():
    with pytest.raises(ZeroDivisionError):
        scratch_op("x", "out", lambda x: 1 / 0)(randn(2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": "x"}, "`inputs` takes a list of strings, got 'x'"),
        ({"outputs": []}, "it needs `inputs` and `outputs`"),
        ({"inputs": ["Maybe(x)"]}, "unknown marker `Maybe`"),
        ({"inputs": ["x: float[N]"]}, "unknown dtype 'float'"),
        ({"attrs": ["a: long"]}, "unknown type 'long'"),
        ({"inplace": ["x"]}, "`inplace` takes a dict"),
        ({"cpu": None}, "it has no kernel"),
        ({"cpu": 3}, "must be a function, got int"),
        ({"cpu": cube_grad}, r"the cpu kernel of scratch must take \(x\) by position"),
        (
            {"grad": CUBE_GRAD | {"cpu": lambda grad_out, x: x}},
            r"\(x, grad_out\) by position, but takes \(grad_out, x\)",
        ),
        ({"grad": CUBE_GRAD | {"gpu": cube_grad}}, "unknown keyword 'gpu'"),
        ({"grad": CUBE_GRAD | {"outputs": ["x"]}}, r"the valid outputs are Grad\(x\)"),
        ({"double_grad": CUBE_GRAD}, r"there is no FUSEDOPS_GRAD_OP\(scratch\)"),
    ],
)
def test_a_wrong_declaration_names_its_line_and_changes_nothing(changes, message):
    scratch_op("x", "out", torch.neg)
    with pytest.raises(DeclarationError, match=rf"test_define.py:\d+: .*{message}"):
        define("fusedops_python::scratch", **keywords("x", "out", cube) | changes)
    assert torch.ops.fusedops_python.scratch(torch.ones(())) == -1


@pytest.mark.parametrize("name", ["swish", "fusedops::swish", "aten::swish", "my ops::swish", "my_ops::a::b", cube])
def test_wrong_names(name):
    with pytest.raises((TypeError, ValueError), match="name"):
        define(name, **keywords("x", "out", cube))


def traced(op, x):
    """A graph that names the kernel op."""
    return torch.jit.trace(Holder(op), x) if HAS_TORCHSCRIPT else make_fx(Holder(op))(x)


def test_a_second_definition_leaves_recorded_graphs_their_kernels():
    x = torch.ones((), requires_grad=True)
    first = scratch_op("x", "out", cube, grad=CUBE_GRAD)
    recorded, graph = first(x), traced(first, x)
    scratch_op("x", "out", torch.neg, grad=CUBE_GRAD | {"cpu": lambda x, grad_out: -grad_out})
    outputs = recorded, first(x), graph(x), torch.ops.fusedops_python.scratch(x)
    assert [torch.autograd.grad(out, x)[0].item() for out in outputs] == [3, 3, -1, -1]


def test_python_fills_in_the_device_that_cpp_lacks():
    op, x = formulas().python_on_cpu, randn(3, grad=True)
    op.set_formula(lambda x: x**3)
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    assert kernels_run_by(lambda: op(x)) == []
    compiled(x)
    assert define(op, cpu=lambda x: 2 * x) is op
    assert_close([op(x), compiled(x), torch.autograd.grad(op(x).sum(), x)[0]], [2 * x, 2 * x, 3 * x * x])
    define(op, grad={"cpu": lambda x, grad_out: 5 * grad_out})
    for each in (op, compiled, torch.ops.fusedops_formulas.python_on_cpu, traced(op, x)):
        assert torch.autograd.grad(each(x).sum(), x)[0].tolist() == [5, 5, 5]


def test_cpp_on_the_cpu_and_python_on_cuda():
    op, x = formulas().python_on_cuda, randn(3)
    op.set_formula(lambda x: x**3)
    define(op, cuda=torch.neg)
    assert_close(op(x), x**3)
    with FakeTensorMode():
        assert kernels_run_by(lambda: op(torch.empty(3, device="cuda"))) == ["python_on_cuda"]
    for changes, message in [
        ({"cpu": cube}, "has a cpu kernel in C"),
        ({"grad": {"cuda": cube_grad}}, "has no FUSEDOPS_GRAD_OP"),
        ({"cuda": cube, "inputs": ["x"]}, "takes only its kernels, and not inputs"),
    ]:
        with pytest.raises(DeclarationError, match=message):
            define(op, **changes)


OPEN_STORED = """
import pathlib, pickle, sys, torch
folder = sys.argv[1]
try:
    pickle.load(open(f"{folder}/lambda.pkl", "rb"))
except pickle.UnpicklingError as error:
    print(error)
x = torch.tensor([2.0], requires_grad=True)
for module in (
    pickle.load(open(f"{folder}/op.pkl", "rb")),
    *(torch.jit.load(path) for path in pathlib.Path(folder).glob("trace.pt")),
    torch.export.load(f"{folder}/program.pt2").module(),
):
    print("slope", torch.autograd.grad(module(x), x)[0].item(), end=" ")
"""


def test_what_is_stored_trains_in_a_process_with_no_compiler(ops, tmp_path, monkeypatch):
    x = torch.ones(1)
    (tmp_path / "lambda.pkl").write_bytes(pickle.dumps(ops.sine))
    (tmp_path / "op.pkl").write_bytes(pickle.dumps(ops.cube))
    if HAS_TORCHSCRIPT:
        torch.jit.trace(Holder(ops.cube), x).save(tmp_path / "trace.pt")
    torch.export.save(torch.export.export(Holder(ops.cube), (x,)), tmp_path / "program.pt2")
    monkeypatch.setenv("PATH", "")
    printed = finish(start_python("-c", OPEN_STORED, tmp_path))
    assert "pickle could not name its kernels" in printed and "slope 12.0 " * (2 + HAS_TORCHSCRIPT) in printed

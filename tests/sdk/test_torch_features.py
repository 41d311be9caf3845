"""Every kind of slot, under every feature of torch that an op must work with."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.compiled_backward import by_compiled_autograd, from_a_compiled_function
from tests.sdk.libraries import finish, formulas, randn, start_python
from tests.sdk.slot_cases import CASES, assert_trains_like_the_reference, loss

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_eager(case):
    assert_trains_like_the_reference(case.function(), case, case.inputs())


@every_case
def test_inference_mode(case):
    with torch.inference_mode():
        inputs = [tensor.clone() for tensor in case.inputs()]
        assert_close(case.function()(*inputs), case.reference(*inputs))


@every_case
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint(case, reentrant):
    inputs = case.inputs()
    loss(checkpoint(lambda *tensors: tuple(case.function()(*tensors)), *inputs, use_reentrant=reentrant)).backward()
    assert_close([tensor.grad for tensor in inputs], torch.autograd.grad(loss(case.reference(*inputs)), inputs))


@every_case
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_data(case, kind):
    inputs = case.inputs()
    expected = [(tensor.shape, tensor.dtype) for tensor in (*case.reference(*inputs), *inputs)]
    function = case.function()
    with FakeTensorMode() if kind == "fake" else torch.device("meta"):
        inputs = case.inputs()
        outputs = function(*inputs)
        results = *outputs, *torch.autograd.grad(loss(outputs), inputs)
    assert [(tensor.shape, tensor.dtype) for tensor in results] == expected


@every_case
def test_func_transforms(case):
    inputs = [tensor.detach() for tensor in case.inputs()]
    everything = tuple(range(len(inputs)))
    batch = [randn(3, *tensor.shape) for tensor in inputs]
    # As in torch, what is written in place must be mapped.
    some_dims = (0, 0, None) if case.call is CASES["in_place_lists"].call else (0, *[None] * len(inputs[1:]))
    some = [alone if dim is None else many for dim, alone, many in zip(some_dims, inputs, batch, strict=True)]

    def results(function):
        gradient = torch.func.grad(lambda *tensors: loss(function(*tensors)), everything)
        return (
            gradient(*inputs),
            torch.func.jacrev(function, everything)(*inputs),
            torch.vmap(function)(*batch),
            torch.vmap(gradient)(*batch),
            torch.vmap(gradient, some_dims)(*some),
            torch.func.grad(lambda *tensors: loss(torch.vmap(function)(*tensors)), everything)(*batch),
        )

    assert_close(results(case.function()), results(case.reference))


@every_case
@torch._dynamo.config.patch(error_on_recompile=True)
def test_compile_once_for_every_size(case):
    torch.compiler.reset()
    compiled = torch.compile(case.function(), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 7):
        assert_trains_like_the_reference(compiled, case, case.inputs(rows))


@torch._dynamo.config.patch(error_on_recompile=True)
def test_an_integer_attribute_does_not_recompile(ops):
    compiled = torch.compile(lambda x, n: ops.echo(x, small=n), fullgraph=True, dynamic=True, backend="aot_eager")
    assert [compiled(randn(), n)[1].item() for n in (5, 6, 7)] == [5, 6, 7]


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


RUN_EXPORTED = """
import sys, torch
from tests.sdk.libraries import features
from tests.sdk.slot_cases import CASES, assert_trains_like_the_reference
features()
for name, case in CASES.items():
    module = torch.export.load(f"{sys.argv[1]}/{name}.pt2").module()
    print(name)
    assert_trains_like_the_reference(lambda *inputs: module(list(inputs)), case, case.inputs(7))
"""


def test_exported_programs_train_in_a_new_process(tmp_path):
    rows = torch.export.Dim("rows")
    for name, case in CASES.items():
        dynamic = [{0: rows} if None in shape else None for shape in case.shapes]
        inputs = [tensor.detach() for tensor in case.inputs(5)]
        program = torch.export.export(Program(case.function()), (inputs,), dynamic_shapes=(dynamic,))
        assert "torch.ops.fusedops_features." in program.graph_module.code
        torch.export.save(program, tmp_path / f"{name}.pt2")
    finish(start_python("-c", RUN_EXPORTED, tmp_path))


@every_case
def test_compiled_autograd_takes_an_eager_call_whole(case):
    torch.compiler.reset()
    for rows in (2, 5):
        inputs = case.inputs(rows)
        expected = torch.autograd.grad(loss(case.reference(*inputs)), inputs)
        assert_close(by_compiled_autograd(loss(case.function()(*inputs)), inputs), expected)


@pytest.mark.parametrize("name", ["no_grad_kernel", "grad_kernel", "double_grad_kernel"])
def test_compiled_autograd_through_a_formula(name):
    torch.compiler.reset()
    op, x = getattr(formulas(), name), randn(3, grad=True)
    assert_close(by_compiled_autograd(op(x).sum(), [x]), (3 * x * x,))
    (slope,) = torch.autograd.grad(op(x).sum(), x, create_graph=True)
    assert_close(by_compiled_autograd(slope.sum(), [x]), (6 * x,))


def test_compiled_autograd_follows_a_new_rule_even_if_it_cannot_trace_it():
    torch.compiler.reset()
    op, x = formulas().with_rule, randn(3, grad=True)
    for rule, slope in [(lambda grad_out: 2 * grad_out, 2), (torch.compiler.disable(lambda grad_out: -grad_out), -1)]:
        op.set_grad(rule)
        assert by_compiled_autograd(op(x).sum(), [x], fullgraph=False)[0].tolist() == [slope] * 3


@every_case
def test_backward_from_a_compiled_function_under_checkpointing(case):
    torch.compiler.reset()
    inputs = case.inputs()
    total = loss(checkpoint(case.function(), *inputs, use_reentrant=False))
    assert_close(from_a_compiled_function(total, inputs), torch.autograd.grad(loss(case.reference(*inputs)), inputs))

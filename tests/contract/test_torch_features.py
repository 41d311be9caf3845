import functools
import subprocess
import sys

import pytest
import torch
import torch._dynamo
from torch.utils._pytree import tree_map_only

from tests.contract.case import convert, floats
from tests.contract.checks import MEDIUM, assert_as_accurate_as_torch, assert_same, of_tensors, results
from tests.op_calls import RecordCalls

RUN_EXPORTED = """
import sys, torch, fusedops
program = torch.export.load(sys.argv[1]).module()
inputs, expected = torch.load(sys.argv[2])
torch.testing.assert_close(program(inputs), expected)
"""


def test_opcheck(case):
    with RecordCalls() as record:
        results(case.function, case.arguments() | dict(case.dropout or {}))
    for call in record.calls:
        constants = tree_map_only(torch.Tensor, torch.Tensor.detach, call.args)
        torch.library.opcheck(call.op, constants, test_utils=("test_schema", "test_faketensor"))
    # The public op takes the kernel op's leading arguments, and hides the outputs that are only saved for backward.
    forward = record.calls[0]
    public = getattr(torch.ops.fusedops, forward.op._opname).default
    arguments = forward.args[: len(public._schema.arguments) - 1]
    leaves = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), arguments)
    torch.library.opcheck(public, leaves)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiles_once_for_every_batch_and_length(case):
    torch.compiler.reset()
    compiled = torch.compile(case.function, fullgraph=True, dynamic=True, backend="aot_eager")
    # Sizes that are equal in the first call are assumed to stay equal, so these match no width.
    for batch, length in ((7, 11), (13, 5), (2, 37)):
        arguments = case.arguments(batch=batch, length=length)
        assert_same(results(compiled, arguments), results(case.function, arguments))


def test_inductor(case):
    arguments = case.arguments()
    assert_same(results(torch.compile(case.function, fullgraph=True), arguments), results(case.function, arguments))


@pytest.mark.slow
def test_export_loads_in_a_new_process(case, tmp_path):
    def tensors_of(**sizes):
        return {name: value.detach() for name, value in case.arguments(**sizes).items() if torch.is_tensor(value)}

    arguments = case.arguments(batch=7, length=11)

    class Model(torch.nn.Module):
        def forward(self, tensors):
            return case.function(**arguments | tensors)

    example, other = tensors_of(batch=7, length=11), tensors_of(batch=13, length=5)
    dynamic = {
        name: {
            axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(value.shape) if size != other[name].size(axis)
        }
        for name, value in example.items()
    }
    program = torch.export.export(Model(), (example,), dynamic_shapes=(dynamic,))
    assert "torch.ops.fusedops." in program.graph_module.code
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save((other, Model()(other)), tmp_path / "data.pt")
    command = [sys.executable, "-c", RUN_EXPORTED, tmp_path / "model.pt2", tmp_path / "data.pt"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_inference_mode(case, variant, device):
    arguments = case.arguments(device, **MEDIUM | variant)
    expected = case.reference(**arguments)
    with torch.inference_mode():
        strided = {name: value.repeat_interleave(2, -1)[..., ::2] for name, value in floats(arguments).items()}
        assert_same(case.function(**arguments | strided), expected)


def test_meta_tensors(case, variant):
    arguments = case.arguments(**variant) | dict(case.dropout or {})
    expected = results(case.function, arguments)
    for name, got in results(case.function, convert(arguments, "meta")).items():
        assert (got.device.type, got.shape, got.dtype) == ("meta", expected[name].shape, expected[name].dtype)


def test_vmap(case):
    for name in (case.data, *case.weights[:1]):
        function, (tensor,) = of_tensors(case.function, case.arguments(), [name])
        samples = torch.stack([tensor * scale for scale in (1.0, -0.5, 2.0)], dim=1)
        assert_same(torch.vmap(function, in_dims=1)(samples), torch.stack([function(x) for x in samples.unbind(1)]))


def test_grad_and_per_sample_gradients(case):
    arguments = case.arguments()

    def loss(function, weights, data):
        given = weights | {case.data: data} if case.weights else {case.data: data * weights["gain"]}
        return function(**arguments | given).sin().sum()

    # An operator with no weights passes its gradient on to one that comes before it.
    weights = {name: arguments[name] for name in case.weights} or {"gain": arguments[case.data]}
    samples = torch.stack([arguments[case.data].detach() * scale for scale in (1.0, -0.5, 2.0)])
    each = [torch.autograd.grad(loss(case.reference, weights, data), list(weights.values())) for data in samples]
    expected = dict(zip(weights, map(torch.stack, zip(*each, strict=True)), strict=True))
    grad = torch.func.grad(functools.partial(loss, case.function))
    assert_same(grad(weights, samples[0]), {name: value[0] for name, value in expected.items()})
    assert_same(torch.vmap(grad, in_dims=(None, 0))(weights, samples), expected)


@pytest.mark.parametrize("data_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_the_dtypes_of_the_unfused_code(case, variant, data_dtype, device):
    arguments = case.arguments(device, torch.float32, **MEDIUM | variant)
    arguments |= convert({case.data: arguments[case.data]}, dtype=data_dtype)
    assert_as_accurate_as_torch(case, arguments, autocast=True)

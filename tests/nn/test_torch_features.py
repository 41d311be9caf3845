"""Every layer under copying, the meta device, torch.compile, torch.export and ONNX export."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import fusedops
from tests.contract.checks import assert_identical, assert_same
from tests.nn.checks import HEADS, HIDDEN, WIDTH, never_unfused, randomized, results, sample
from tests.op_calls import RecordCalls

pytestmark = never_unfused

TRANSFORMER = {"dim_feedforward": HIDDEN, "dropout": 0.0, "activation": "gelu", "batch_first": True}
ARGUMENTS = {
    "FeedForward": ((WIDTH, HIDDEN, 0.0, "gelu_tanh"), {}),
    "TransformerEncoderLayer": ((WIDTH, HEADS), TRANSFORMER),
    "TransformerDecoderLayer": ((WIDTH, HEADS), TRANSFORMER),
    "GateAttention": ((WIDTH, WIDTH, WIDTH, 4, HEADS), {}),
}
every_layer = pytest.mark.parametrize("name", ARGUMENTS)


def construct(name, **options):
    args, kwargs = ARGUMENTS[name]
    return getattr(fusedops.nn, name)(*args, **kwargs, **options)


def inputs_of(name, batch=3, length=6):
    x, other = sample(batch, length, WIDTH), sample(batch, length, WIDTH)
    return {"TransformerDecoderLayer": (x, other), "GateAttention": (x, other, [sample(batch, 1, 1, length)])}.get(
        name, (x,)
    )


def fused_nodes(graph):
    return sum("fusedops" in str(node.target) for node in graph.nodes if node.op == "call_function")


def dynamic_sizes(inputs):
    """Batch and length, for each of `inputs_of`."""
    dynamic = torch.export.Dim.DYNAMIC
    return tuple([{0: dynamic, 3: dynamic}] if isinstance(x, list) else {0: dynamic, 1: dynamic} for x in inputs)


def in_float32(tree):
    return torch.utils._pytree.tree_map(lambda x: x.detach().float() if x.is_floating_point() else x, tree)


@every_layer
def test_survives_copying_and_the_meta_device(name):
    layer, inputs = randomized(construct(name)), inputs_of(name)
    lazy = construct(name, device="meta", dtype=torch.float64)
    assert lazy(*torch.utils._pytree.tree_map(lambda x: x.to("meta"), inputs)).shape == inputs[0].shape
    lazy.to_empty(device="cpu").load_state_dict(layer.state_dict())
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), lazy):
        assert_identical(results(other, *inputs), results(layer, *inputs))
    torch.testing.assert_close(lazy.to(torch.float32)(*in_float32(inputs)), layer(*inputs).float())


@every_layer
def test_compiles_into_one_graph_for_every_size(name):
    # Tracing the backward of torch's own attention would take most of this file's time.
    layer, counter = randomized(construct(name)), CompileCounterWithBackend("eager" if "Layer" in name else "aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for inputs in (inputs_of(name), inputs_of(name, 5, 9)):
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(results(compiled, *inputs), results(layer, *inputs))
    assert fused_nodes(counter.graphs[-1].graph) == 1


def test_a_compiled_layer_notices_a_new_child():
    layer, x = randomized(construct("FeedForward")), sample(3, WIDTH)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    before = compiled(x)
    layer.linear1 = nn.Sequential(layer.linear1, nn.Tanh())
    with pytest.warns(UserWarning, match="`linear1` is a .*Sequential"):
        after = compiled(x)
    assert not torch.allclose(after, before)
    assert_same(after, layer._unfused(x))


@every_layer
def test_exports(name):
    layer, inputs = randomized(construct(name)), inputs_of(name)
    file = io.BytesIO()
    torch.export.save(torch.export.export(layer, inputs, dynamic_shapes=dynamic_sizes(inputs)), file)
    program, inputs = torch.export.load(file), inputs_of(name, 5, 9)
    assert fused_nodes(program.graph) == 1
    assert_same(program.module()(*inputs), layer(*inputs))


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # in torch's attention
@every_layer
def test_per_sample_gradients(name):
    layer, inputs = randomized(construct(name)), inputs_of(name)

    def loss(parameters, inputs):
        return torch.func.functional_call(layer, parameters, inputs).sin().sum()

    got = torch.vmap(torch.func.grad(loss), in_dims=(None, 0))(dict(layer.named_parameters()), inputs)
    expected = torch.autograd.grad(layer(*inputs)[1].sin().sum(), list(layer.parameters()))
    assert_same(tuple(gradient[1] for gradient in got.values()), expected)


def run_in_onnx_runtime(program, inputs):
    proto = program.model_proto
    assert {node.domain for node in proto.graph.node} == {""}
    session = pytest.importorskip("onnxruntime").InferenceSession(proto.SerializeToString())
    tensors = zip(session.get_inputs(), torch.utils._pytree.tree_leaves(inputs), strict=True)
    return torch.from_numpy(session.run(None, {given.name: tensor.numpy() for given, tensor in tensors})[0])


@every_layer
def test_onnx(name):
    pytest.importorskip("onnxscript")
    layer = randomized(construct(name)).float().eval()
    example, other = in_float32((inputs_of(name), inputs_of(name, 5, 9)))
    program = torch.onnx.export(layer, example, dynamic_shapes=dynamic_sizes(example), verbose=False)
    with RecordCalls() as record:
        expected = layer(*other)
    assert len(record.calls) == 1
    torch.testing.assert_close(run_in_onnx_runtime(program, other), expected, atol=1e-5, rtol=1e-4)

"""Patched models under torch.compile, torch.export and ONNX export."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from tests.contract.checks import assert_same
from tests.nn.checks import never_unfused, patched_copy, randomized, results, sample
from tests.nn.test_torch_features import fused_nodes, run_in_onnx_runtime
from tests.op_calls import SEES_INNER_CALLS, profiled_calls
from tests.patching import models
from tests.patching.own_models import gpt, tokens

pytestmark = never_unfused


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def nodes_of(name, graph):
    return sum("fusedops" in str(node.target) and f".{name}" in str(node.target) for node in graph.graph.nodes)


def forward_graph(model, *inputs):
    """As Inductor would get it."""
    graphs = []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
    torch.compile(model, fullgraph=True, backend=backend)(*inputs)
    return graphs[0]


def test_a_compiled_model_keeps_its_blocks_and_calls():
    graph = forward_graph(patched_copy(gpt(0.2).float()), tokens(), tokens())
    expected = {"feedforward": 1, "rms_norm": 2, "sdpa": 1, "dropout": 2, "cross_entropy": 1, "linear": 3}
    assert {name: nodes_of(name, graph) for name in expected} == expected


@pytest.mark.skipif(not SEES_INNER_CALLS, reason="torch shows no call inside another")
def test_torchs_attention_layer_is_compiled_with_our_kernel():
    layer = patched_copy(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True))
    assert nodes_of("sdpa", forward_graph(layer, torch.randn(2, 5, 16))) == 1


@pytest.mark.parametrize("how", ["whole", "with a break", "layer by layer", "its forward"])
def test_a_compiled_model_gives_the_same(how):
    stock = gpt()
    if how == "with a break":
        stock.block.attention.qkv.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    model = patched_copy(stock)
    if how == "layer by layer":
        model.block.compile(backend="eager", fullgraph=True)
    elif how == "its forward":
        model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    else:
        model = torch.compile(model, backend="eager", fullgraph=how == "whole")
    with profiled_calls() as events:
        got = results(model, tokens(), tokens())
    assert_same(got, results(stock, tokens(), tokens()))
    assert any("feedforward" in event.name for event in events)


def test_a_recurrent_layer_runs_our_kernel_between_two_graphs():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(5, 6)

        def forward(self, x):
            return self.rnn(x.sin())[0].cos()

    stock, x = randomized(Tagger()), sample(4, 3, 5)
    with profiled_calls() as events:
        got = results(torch.compile(patched_copy(stock), backend="eager"), x)
    assert_same(got, results(stock, x))
    assert any("lstm_layer" in event.name for event in events)


def test_an_exported_recurrent_layer_takes_any_length():
    stock, longer = randomized(nn.GRU(5, 6)), sample(9, 3, 5)
    steps = ({0: torch.export.Dim("steps")},)
    program = torch.export.export(patched_copy(stock), (sample(4, 3, 5),), dynamic_shapes=steps)
    assert_same(program.module()(longer), stock(longer))


def test_a_compiled_helper_can_be_checkpointed_from_a_patched_module():
    helper = torch.compile(lambda x: F.rms_norm(x.sin(), (8,)), backend="aot_eager", fullgraph=True)

    class Model(nn.Module):
        def forward(self, x):
            return checkpoint(helper, x, use_reentrant=False)

    x = sample(3, 8)
    assert_same(results(patched_copy(Model()), x), results(Model(), x))


@pytest.mark.parametrize("name", ["bert", "gpt2", "esmfold", "transformer"])
def test_a_patched_model_compiles_whole(name):
    model, counter = models.build(name), CompileCounterWithBackend("eager")
    torch.compiler.reset()
    compiled = torch.compile(patched_copy(model.stock), fullgraph=True, backend=counter)
    assert_same(results(compiled, **model.inputs), results(model.stock, **model.inputs))
    (graph,) = counter.graphs
    assert {name: nodes_of(name, graph) for name in model.calls} == model.calls


def test_a_patched_model_exports():
    model = models.hugging_face("bert")
    program = torch.export.export(patched_copy(model.stock), (), model.inputs)
    assert fused_nodes(program.graph) == models.LAYERS
    assert_same(program.module()(**model.inputs).last_hidden_state, model.stock(**model.inputs).last_hidden_state)


def test_onnx_of_a_patched_model():
    pytest.importorskip("onnxscript")
    model = models.hugging_face("bert", num_hidden_layers=1, hidden_dropout_prob=0.1)
    stock = model.stock.float().eval()
    program = torch.onnx.export(patched_copy(stock), (), kwargs=model.inputs, verbose=False)
    expected = stock(**model.inputs).last_hidden_state
    torch.testing.assert_close(run_in_onnx_runtime(program, model.inputs), expected, atol=1e-5, rtol=1e-4)

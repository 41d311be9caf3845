"""Tools that trace, count, convert or differentiate a model, on a stock model beside a patched one."""

import io

import pytest
import torch
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils.flop_counter import FlopCounterMode

import fusedops
from tests.contract.checks import assert_same
from tests.nn.checks import HEADS, HIDDEN, WIDTH, patched_copy, randomized, sample
from tests.op_calls import RecordCalls
from tests.patching import folding, models
from tests.torchscript import needs_torchscript

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore:fusedops.* runs unfused"
)


class Around(nn.Module):
    """Gives every block one input and one output."""

    def __init__(self, block, inputs=1):
        super().__init__()
        self.block, self.inputs = block, inputs

    def forward(self, x):
        out = self.block(*[x] * self.inputs)
        return out[0] if isinstance(self.block, nn.RNNBase) else out


def blocks(library):
    """`library` is torch.nn or fusedops.nn."""
    attention = getattr(library, "GateAttention", folding.Attention)
    return {
        "gru": lambda: Around(library.GRU(WIDTH, WIDTH, 2, bidirectional=True)),
        "encoder": lambda: Around(library.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, 0.0)),
        "decoder": lambda: Around(library.TransformerDecoderLayer(WIDTH, HEADS, HIDDEN, 0.0), inputs=2),
        "attention": lambda: Around(attention(WIDTH, WIDTH, WIDTH, 4, HEADS), inputs=2),
    }


every_block = pytest.mark.parametrize("name", blocks(nn))
patched_and_built = pytest.mark.parametrize("patched", [True, False], ids=["patched", "built"])


def pair(name, patched=True):
    stock = randomized(blocks(nn)[name]())
    ours = patched_copy(stock) if patched else blocks(fusedops.nn)[name]().double()
    ours.load_state_dict(stock.state_dict())
    return ours, stock


def batch():
    return sample(5, 3, WIDTH).detach()


@every_block
@patched_and_built
def test_forward_mode_derivatives(name, patched):
    x, tangent = batch(), batch()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        got, expected = (torch.func.jvp(module, (x,), (tangent,)) for module in pair(name, patched))
    assert_same(got, expected)


@every_block
def test_vectorised_jacobians(name):
    x = sample(2, 1, WIDTH).detach()
    assert_same(*(torch.autograd.functional.jacobian(module, x, vectorize=True) for module in pair(name)))


@every_block
@patched_and_built
def test_flops_are_counted(name, patched):
    def flops(module):
        with FlopCounterMode(display=False) as counter:
            module(batch()).sum().backward()
        return counter.get_total_flops()

    got, expected = map(flops, pair(name, patched))
    assert got == expected > 0


@every_block
@patched_and_built
def test_fx_traces(name, patched):
    ours, stock = pair(name, patched)
    traced, x = torch.fx.symbolic_trace(ours), batch()
    with RecordCalls() as record:
        assert_same(traced(x), stock(x))
    # torch.fx looks inside the attention of another library, as it does without the patch.
    assert bool(record.calls) != (name == "attention" and patched)


@every_block
@needs_torchscript
def test_a_jit_trace_is_the_stock_models(name):
    def kinds(module):
        return [node.kind() for node in torch.jit.trace(module, batch()).inlined_graph.nodes()]

    got, expected = map(kinds, pair(name))
    assert got == expected


@every_block
@needs_torchscript
def test_a_jit_trace_of_our_layers_is_saved_and_stays_fused(name):
    (ours, stock), file, x = pair(name, patched=False), io.BytesIO(), batch()
    torch.jit.save(torch.jit.trace(ours, batch()), file)
    with RecordCalls() as record:
        assert_same(torch.jit.load(io.BytesIO(file.getvalue()))(x), stock(x))
    assert record.calls


@pytest.mark.parametrize("name", ["gru", "transformer", "bert", "esmfold"])
@needs_torchscript
def test_jit_script_says_to_unpatch(name):
    with pytest.raises(RuntimeError, match=r"cannot compile a patched \w+: call fusedops.unpatch\(model\) first"):
        torch.jit.script(patched_copy(models.build(name).stock))


@needs_torchscript
def test_jit_script_works_once_unpatched():
    stock = nn.Sequential(nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, 0.0), nn.GRU(WIDTH, 4)).double()
    ours, x = patched_copy(stock), batch()
    with pytest.raises(RuntimeError, match="unpatch"):
        torch.jit.script(ours)
    fusedops.unpatch(ours)
    assert_same(torch.jit.script(ours)(x), stock(x))


@pytest.mark.parametrize("build", [*blocks(fusedops.nn).values(), lambda: fusedops.nn.FeedForward(WIDTH)])
@needs_torchscript
def test_jit_script_of_our_layers_names_what_works(build):
    with pytest.raises(RuntimeError, match=r"cannot compile fusedops' .* use torch\.export or torch\.jit\.trace"):
        torch.jit.script(build())


def test_expanded_weights_give_per_sample_gradients():
    stock, x = randomized(nn.GRU(WIDTH, 4, batch_first=True)), batch()

    def gradients(module):
        call_for_per_sample_grads(module)(x)[0].sum().backward()
        return [parameter.grad_sample for parameter in module.parameters()]

    assert_same(gradients(patched_copy(stock)), gradients(stock))


def onnx_file(module, inputs, **options):
    pytest.importorskip("onnx")
    file = io.BytesIO()
    torch.onnx.export(module, inputs, file, dynamo=False, **options)
    return file.getvalue()


def onnx_results(file, **inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(file)
    return tuple(map(torch.from_numpy, session.run(None, {name: x.numpy() for name, x in inputs.items()})))


@every_block
@patched_and_built
def test_the_torchscript_onnx_exporter(name, patched):
    (ours, stock), x = (module.float().eval() for module in pair(name, patched)), batch().float()
    file = onnx_file(ours, (x,), input_names=["x"])
    torch.testing.assert_close(onnx_results(file, x=x)[0], stock(x), atol=1e-5, rtol=1e-4)
    if patched:
        assert file == onnx_file(stock, (x,), input_names=["x"])


class PackRunPad(nn.Module):
    def __init__(self, layer, is_sorted):
        super().__init__()
        self.layer, self.is_sorted = layer, is_sorted

    def forward(self, x, lengths):
        out, h_n = self.layer(pack_padded_sequence(x, lengths, enforce_sorted=self.is_sorted))
        return pad_packed_sequence(out)[0], h_n


GRUS = {
    "patched": lambda *args, **options: patched_copy(nn.GRU(*args, **options)),
    "built": fusedops.nn.GRU,
    "reset before": lambda *args, **options: fusedops.nn.GRU(*args, **options, reset_after=False),
}


@pytest.mark.filterwarnings("ignore:Exporting a model to ONNX with a batch_size other than 1")
@pytest.mark.parametrize("kind", GRUS)
@pytest.mark.parametrize(
    ("layers", "bidirectional", "is_sorted"), [(1, False, True), (2, True, False), (2, False, True)]
)
def test_onnx_of_pack_gru_pad_takes_other_lengths(kind, layers, bidirectional, is_sorted):
    model = PackRunPad(GRUS[kind](WIDTH, 4, layers, bidirectional=bidirectional), is_sorted).eval()
    axes = {"x": {0: "steps", 1: "batch"}, "lengths": {0: "batch"}}
    file = onnx_file(model, (batch().float(), torch.tensor([5, 3, 2])), input_names=list(axes), dynamic_axes=axes)
    other = {"x": torch.randn(7, 4, WIDTH), "lengths": torch.tensor([7, 6, 2, 1] if is_sorted else [2, 7, 1, 6])}
    torch.testing.assert_close(onnx_results(file, **other), model(**other), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["built", "reset before"])  # torch's own layer gives an invalid graph
def test_onnx_of_sequences_that_arrive_packed(kind):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = GRUS[kind](WIDTH, 4)

        def forward(self, rows, batch_sizes, hx):
            return self.layer(PackedSequence(rows, batch_sizes), hx)[0].data

    model = Model().eval()
    inputs = {"rows": torch.randn(6, WIDTH), "batch_sizes": torch.tensor([3, 2, 1]), "hx": torch.randn(1, 3, 4)}
    file = onnx_file(model, tuple(inputs.values()), input_names=list(inputs))
    torch.testing.assert_close(onnx_results(file, **inputs)[0], model(**inputs), atol=1e-5, rtol=1e-4)

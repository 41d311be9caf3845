import copy
import io
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence

import fusedops
from benchmarks.harness.memory import saved_bytes
from tests.contract.checks import assert_identical, assert_same, upstream

FEATURES, WIDTH, STEPS, BATCH = 5, 18, 6, 3


def pair(device="cpu", dtype=torch.float64, **options):
    """Our layer and torch's, with equal parameters."""
    torch.manual_seed(0)
    theirs = nn.GRU(FEATURES, WIDTH, device=device, dtype=dtype, **options)
    ours = fusedops.nn.GRU(FEATURES, WIDTH, device=device, dtype=dtype, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def sample(layer, form="dense", with_hx=True, steps=STEPS, batch=BATCH):
    weight = layer.weight_hh_l0
    x = torch.randn(steps, batch, FEATURES).to(weight)
    hx = torch.randn(layer.num_layers * (1 + layer.bidirectional), batch, WIDTH).to(weight)
    if form == "unbatched":
        x, hx = x[:, 0], hx[:, 0]
    elif form == "dense":
        x = x.transpose(0, 1).contiguous() if layer.batch_first else x
    else:
        lengths = [1 + 4 * index % steps for index in range(batch)]
        ordered = form == "packed_sorted"
        x = pack_padded_sequence(x, sorted(lengths, reverse=True) if ordered else lengths, enforce_sorted=ordered)
    (x.data if isinstance(x, PackedSequence) else x).requires_grad_()
    return (x, hx.requires_grad_()) if with_hx else (x,)


def results(layer, inputs):
    """Both outputs, and the gradient of every input and parameter."""
    torch.manual_seed(1)
    out, h_n = layer(*inputs)
    outputs = [out.data if isinstance(out, PackedSequence) else out, h_n]
    leaves = [x.data if isinstance(x, PackedSequence) else x for x in inputs] + list(layer.parameters())
    return out, h_n, torch.autograd.grad(outputs, leaves, [upstream(output) for output in outputs])


@pytest.mark.parametrize("form", ["dense", "unbatched", "packed", "packed_sorted"])
@pytest.mark.parametrize(("num_layers", "bidirectional"), [(1, False), (1, True), (3, False), (2, True)])
def test_matches_torch(form, num_layers, bidirectional):
    for bias, batch_first, with_hx in itertools.product([False, True], repeat=3):
        ours, theirs = pair(num_layers=num_layers, bidirectional=bidirectional, bias=bias, batch_first=batch_first)
        inputs = sample(ours, form, with_hx)
        got, expected = results(ours, inputs), results(theirs, inputs)
        assert_same(got, expected)
        assert type(got[0]) is type(expected[0])
        if form == "dense":
            assert got[0].stride() == expected[0].stride()


@pytest.mark.parametrize("form", ["dense", "packed"])
def test_matches_torch_on_every_back_end(form, device):
    ours, theirs = pair(device, num_layers=2, bidirectional=True, batch_first=True)
    ours.flatten_parameters()
    inputs = sample(ours, form)
    assert_same(results(ours, inputs), results(theirs, inputs))


@pytest.mark.parametrize("form", ["dense", "packed"])
@pytest.mark.parametrize("training", [False, True])
def test_dropout_draws_the_masks_that_torch_draws(form, training):
    ours, theirs = (layer.train(training) for layer in pair(num_layers=3, dropout=0.4, batch_first=True))
    inputs = sample(ours, form)
    assert_same(results(ours, inputs), results(theirs, inputs))


def test_same_initialisation_and_description():
    options = {"num_layers": 2, "bias": False, "batch_first": True, "dropout": 0.5, "bidirectional": True}
    layers = []
    for kind in (fusedops.nn.GRU, nn.GRU):
        torch.manual_seed(0)
        layers.append(kind(FEATURES, WIDTH, *options.values()))
    assert_identical(layers[0].state_dict(), layers[1].state_dict())
    assert repr(layers[0]) == repr(layers[1])
    assert repr(fusedops.nn.GRU(1, 2, reset_after=False)) == "GRU(1, 2, reset_after=False)"


def test_steps_one_at_a_time_match_the_whole(device):
    layer, _ = pair(device, num_layers=2)
    x, hx = sample(layer)
    outs, h = [], hx
    for step in x.split(1):
        out, h = layer(step, h)
        outs.append(out)
    assert_same((torch.cat(outs), h), layer(x, hx))


def test_reset_before_is_paddles_operator_after_converting_the_weights():
    layer = fusedops.nn.GRU(FEATURES, WIDTH, reset_after=False, dtype=torch.float64)
    sequences = [torch.randn(length, FEATURES, dtype=torch.float64) for length in (2, 5, 3)]

    def update_first(blocks):
        r, z, n = blocks.chunk(3)
        return torch.cat([z, r, n])

    gates, candidate = update_first(layer.weight_hh_l0).split(2 * WIDTH)
    weight = torch.cat([gates.T.flatten(), candidate.T.flatten()]).view(WIDTH, 3 * WIDTH)
    bias = update_first(layer.bias_ih_l0 + layer.bias_hh_l0)[None]
    projected = torch.cat(sequences) @ update_first(layer.weight_ih_l0).T
    out, _ = layer(pack_sequence(sequences, enforce_sorted=False))
    expected = torch.cat(nn.utils.rnn.unpack_sequence(out))
    assert_same(fusedops.gru(projected, [2, 5, 3], weight, bias, origin_mode=True), expected)


@pytest.mark.parametrize("reset_after", [False, True])
def test_survives_copying_and_the_meta_device(reset_after):
    layer = fusedops.nn.GRU(FEATURES, WIDTH, 2, reset_after=reset_after).double()
    inputs = sample(layer)
    lazy = fusedops.nn.GRU(FEATURES, WIDTH, 2, reset_after=reset_after, device="meta", dtype=torch.float64)
    assert lazy(inputs[0].to("meta"))[0].shape == (STEPS, BATCH, WIDTH)
    lazy.to_empty(device="cpu").load_state_dict(layer.state_dict())
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), lazy):
        assert_identical(results(other, inputs), results(layer, inputs))


def test_reads_the_weights_of_the_moment():
    ours, theirs = pair()
    inputs = sample(ours)
    for layer in (ours, theirs):
        layer(*inputs)
        layer.weight_hh_l0.data.mul_(-2)
        nn.utils.parametrizations.weight_norm(layer, "weight_ih_l0")
        layer.parametrizations.weight_ih_l0.original0.data.mul_(3)
    assert_same(results(ours, inputs), results(theirs, inputs))


def test_autocast_gives_torchs_dtypes():
    ours, theirs = pair(dtype=torch.float32, num_layers=2)
    (x,) = sample(ours, with_hx=False)
    with torch.autocast("cpu", torch.bfloat16):
        for input in (x, x.bfloat16()):
            torch.testing.assert_close(ours(input), theirs(input), atol=0.02, rtol=0)


def test_keeps_less_for_backward_than_torch():
    ours, theirs = pair()
    (x,) = sample(ours, with_hx=False)
    kept = [saved_bytes(lambda layer=layer: layer(x), [x, *layer.parameters()]) for layer in (ours, theirs)]
    assert 0 < kept[0] <= 0.75 * kept[1]


@pytest.mark.parametrize("form", ["dense", "packed", "packed_sorted"])
def test_compiles_into_one_graph_for_every_length(form):
    layer, _ = pair(num_layers=2, bidirectional=True, batch_first=True)
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for steps, batch in ((11, 7), (300, 3)):
        inputs = sample(layer, form, with_hx=form == "packed", steps=steps, batch=batch)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(results(compiled, inputs), results(layer, inputs))
    assert 0 < counter.op_count < 40 * counter.frame_count


def test_export_takes_any_length():
    layer, _ = pair(num_layers=2)
    dynamic = ({0: torch.export.Dim("steps"), 1: torch.export.Dim("batch")},)
    program = torch.export.export(layer, sample(layer, with_hx=False), dynamic_shapes=dynamic)
    inputs = sample(layer, with_hx=False, steps=9, batch=4)
    assert_same(program.module()(*inputs), layer(*inputs))


def test_per_sample_gradients():
    ours, theirs = pair(bidirectional=True)
    (x,) = sample(ours, with_hx=False)

    def loss(parameters, sequence):
        return torch.func.functional_call(ours, parameters, sequence)[0].sin().sum()

    got = torch.vmap(torch.func.grad(loss), in_dims=(None, 1))(dict(ours.named_parameters()), x)
    for index, sequence in enumerate(x.unbind(1)):
        expected = torch.autograd.grad(theirs(sequence)[0].sin().sum(), list(theirs.parameters()))
        assert_same(tuple(grad[index] for grad in got.values()), expected)


def test_gradient_penalty_matches_torch():
    def penalty_grads(layer):
        (slope,) = torch.autograd.grad(layer(x)[1].sum(), x.data, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    ours, theirs = pair(num_layers=2)
    (x,) = sample(ours, "packed", with_hx=False)
    assert_same(penalty_grads(ours), penalty_grads(theirs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("reset_after", "form", "dynamo"),
    [(True, "dense", True), (False, "dense", True), (True, "packed_sorted", True), (True, "dense", False)],
)
def test_onnx(reset_after, form, dynamo):
    onnx, onnxruntime, _ = map(pytest.importorskip, ["onnx", "onnxruntime", "onnxscript"])

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = fusedops.nn.GRU(FEATURES, WIDTH, 2, bidirectional=True, reset_after=reset_after)

        def forward(self, x, hx, batch_sizes=None):
            out, h_n = self.layer(x if batch_sizes is None else PackedSequence(x, batch_sizes), hx)
            return out if batch_sizes is None else out.data, h_n

    def tensors(**sizes):
        x, hx = sample(model.layer, form, **sizes)
        given = {"x": x, "hx": hx} if form == "dense" else {"x": x.data, "hx": hx, "batch_sizes": x.batch_sizes}
        return {name: tensor.detach() for name, tensor in given.items()}

    model = Model().eval()
    example, other = tensors(steps=11, batch=7), tensors(steps=23, batch=2)
    axes = {
        name: [axis for axis, size in enumerate(x.shape) if size != other[name].size(axis)]
        for name, x in example.items()
    }
    if dynamo:
        dynamic = {name: dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in axes}
        proto = torch.onnx.export(model, (), kwargs=example, dynamic_shapes=dynamic, verbose=False).model_proto
    else:
        file = io.BytesIO()
        torch.onnx.export(model, tuple(example.values()), file, input_names=list(axes), dynamic_axes=axes, dynamo=False)
        proto = onnx.load_from_string(file.getvalue())
    assert [node.op_type for node in proto.graph.node].count("GRU") == 2
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    got = session.run(None, {name: tensor.numpy() for name, tensor in other.items()})
    torch.testing.assert_close(tuple(map(torch.from_numpy, got)), model(**other), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ([(FEATURES,)], ValueError, "GRU: input must have 2 or 3 dimensions, got 1"),
        ([(4, 3, 7)], RuntimeError, r"GRU: input.size\(-1\) must be input_size, 5, got 7"),
        ([(4, 3, FEATURES), (1, 2, WIDTH)], RuntimeError, r"GRU: hx must have shape \[1, 3, 18\], got \[1, 2, 18\]"),
        ([(4, FEATURES), (1, 1, WIDTH)], RuntimeError, r"GRU: hx must have shape \[1, 18\], got \[1, 1, 18\]"),
    ],
)
def test_wrong_shapes(shapes, error, message):
    with pytest.raises(error, match=message):
        fusedops.nn.GRU(FEATURES, WIDTH)(*map(torch.zeros, shapes))


def test_wrong_options():
    with pytest.raises(TypeError, match="reset_after must be a bool, got str"):
        fusedops.nn.GRU(FEATURES, WIDTH, reset_after="no")
    with pytest.raises(ValueError, match="dropout"):
        fusedops.nn.GRU(FEATURES, WIDTH, 2, dropout=1.5)

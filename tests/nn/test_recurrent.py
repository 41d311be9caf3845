import copy
import io
import itertools
import pickle
import re

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map_only

import fusedops
from benchmarks.harness.memory import saved_bytes
from tests.contract.checks import assert_identical, assert_same, upstream
from tests.nn.checks import assert_matches, never_unfused, patched_copy

pytestmark = [never_unfused, pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")]

FEATURES, WIDTH, STEPS, BATCH = 5, 18, 6, 3
KINDS = {"gru": ("GRU", {}), "lstm": ("LSTM", {}), "projected": ("LSTM", {"proj_size": 4}), "rnn": ("RNN", {})}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_class = pytest.mark.parametrize("name", ["GRU", "LSTM", "RNN"])


def pair(kind, device="cpu", dtype=torch.float64, **options):
    """Our layer and torch's, with equal parameters."""
    name, own_options = KINDS[kind]
    torch.manual_seed(0)
    theirs, ours = (
        getattr(library, name)(FEATURES, WIDTH, device=device, dtype=dtype, **own_options, **options)
        for library in (nn, fusedops.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def floats(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def sample(layer, form="dense", with_hx=True, steps=STEPS, batch=BATCH):
    weight = layer.weight_hh_l0
    x = torch.randn(steps, batch, FEATURES).to(weight)
    sizes = layer.num_layers * (1 + layer.bidirectional), *[batch] * (form != "unbatched")
    hx = torch.randn(*sizes, layer.proj_size or WIDTH).to(weight)
    if layer.mode == "LSTM":
        hx = hx, torch.randn(*sizes, WIDTH).to(weight)
    if form == "unbatched":
        x = x[:, 0]
    elif form == "dense":
        x = x.transpose(0, 1).contiguous() if layer.batch_first else x
    else:
        lengths = [1 + 4 * index % steps for index in range(batch)]
        ordered = form == "packed_sorted"
        x = pack_padded_sequence(x, sorted(lengths, reverse=True) if ordered else lengths, enforce_sorted=ordered)
    for leaf in floats((x, hx)):
        leaf.requires_grad_()
    return (x, hx) if with_hx else (x,)


def results(layer, inputs):
    """The output, the last states, and the gradient of every input and parameter."""
    torch.manual_seed(1)
    out, last = layer(*inputs)
    outputs, leaves = floats((out, last)), [*floats(inputs), *layer.parameters()]
    return out, last, torch.autograd.grad(outputs, leaves, [upstream(output) for output in outputs])


@pytest.mark.parametrize("form", ["dense", "unbatched", "packed", "packed_sorted"])
@pytest.mark.parametrize(("num_layers", "bidirectional"), [(1, False), (3, False), (2, True)])
@each_kind
def test_matches_torch(kind, form, num_layers, bidirectional):
    for bias, batch_first, with_hx in itertools.product([False, True], repeat=3):
        ours, theirs = pair(
            kind, num_layers=num_layers, bidirectional=bidirectional, bias=bias, batch_first=batch_first
        )
        inputs = sample(ours, form, with_hx)
        got, expected = results(ours, inputs), results(theirs, inputs)
        assert_same(got, expected)
        assert list(map(type, got)) == list(map(type, expected))
        if form == "dense":
            assert got[0].stride() == expected[0].stride()


@pytest.mark.parametrize("form", ["dense", "packed"])
@each_kind
def test_matches_torch_on_every_back_end(kind, form, device):
    ours, theirs = pair(kind, device, num_layers=2, bidirectional=True, batch_first=True)
    ours.flatten_parameters()
    inputs = sample(ours, form)
    assert_same(results(ours, inputs), results(theirs, inputs))


@pytest.mark.parametrize("form", ["dense", "packed"])
@pytest.mark.parametrize("training", [False, True])
@each_kind
def test_dropout_draws_the_masks_that_torch_draws(kind, form, training):
    ours, theirs = (layer.train(training) for layer in pair(kind, num_layers=3, dropout=0.4, batch_first=True))
    inputs = sample(ours, form)
    assert_same(results(ours, inputs), results(theirs, inputs))


@each_class
def test_same_initialisation_and_description(name):
    arguments = [2, *["relu"] * (name == "RNN"), False, True, 0.5, True, *[4] * (name == "LSTM")]
    layers = []
    for library in (fusedops.nn, nn):
        torch.manual_seed(0)
        layers.append(getattr(library, name)(FEATURES, WIDTH, *arguments))
    assert_identical(layers[0].state_dict(), layers[1].state_dict())
    assert (repr(layers[0]), layers[0].mode) == (repr(layers[1]), layers[1].mode)


def module_info(name):
    from torch.testing._internal.common_modules import module_db  # late, since the import takes seconds

    return next(info for info in module_db if info.module_cls is getattr(nn, name))


@each_class
def test_torchs_own_samples(name):
    info = module_info(name)
    samples = info.module_inputs_func(info, "cpu", torch.float64, True, True, with_packed_sequence=True)
    assert samples
    for each in samples:
        options = each.constructor_input.kwargs
        theirs, ours = (getattr(library, name)(**options).double() for library in (nn, fusedops.nn))
        ours.load_state_dict(theirs.state_dict())
        for layer in (ours, patched_copy(theirs)):
            assert_matches(layer, theirs, *each.forward_input.args, calls={f"{name.lower()}_layer": 2})


@each_class
def test_torchs_own_error_inputs(name):
    info = module_info(name)
    errors = info.module_error_inputs_func(info, "cpu", torch.float32, False, True)
    assert errors
    for error in errors:
        given = error.module_error_input
        with pytest.raises(error.error_type, match=error.error_regex):
            layer = getattr(fusedops.nn, name)(*given.constructor_input.args, **given.constructor_input.kwargs)
            layer(*given.forward_input.args)


@pytest.mark.parametrize("form", ["dense", "packed"])
@each_kind
def test_what_the_kernels_cannot_take_runs_torchs_code(kind, form):
    ours, theirs = pair(kind, dtype=torch.complex128)
    inputs = sample(ours, form)
    with pytest.warns(UserWarning, match="runs unfused, because it holds a tensor of torch.complex128"):
        assert_identical(ours(*inputs), theirs(*inputs))


@each_kind
def test_steps_one_at_a_time_match_the_whole(kind, device):
    layer, _ = pair(kind, device, num_layers=2)
    x, hx = sample(layer)
    outs, h = [], hx
    for step in x.split(1):
        out, h = layer(step, h)
        outs.append(out)
    assert_same((torch.cat(outs), h), layer(x, hx))


def test_reset_before_is_paddles_operator_after_converting_the_weights():
    layer = fusedops.nn.GRU(FEATURES, WIDTH, reset_after=False, dtype=torch.float64)
    assert repr(layer) == "GRU(5, 18, reset_after=False)"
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


@pytest.mark.parametrize(("name", "options"), [*KINDS.values(), ("GRU", {"reset_after": False})])
def test_survives_copying_and_the_meta_device(name, options):
    layer = getattr(fusedops.nn, name)(FEATURES, WIDTH, 2, **options).double()
    inputs = sample(layer)
    lazy = getattr(fusedops.nn, name)(FEATURES, WIDTH, 2, **options, device="meta", dtype=torch.float64)
    assert lazy(inputs[0].to("meta"))[0].shape == (STEPS, BATCH, layer.proj_size or WIDTH)
    lazy.to_empty(device="cpu").load_state_dict(layer.state_dict())
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), lazy):
        assert_identical(results(other, inputs), results(layer, inputs))


@each_kind
def test_reads_the_weights_of_the_moment(kind):
    ours, theirs = pair(kind)
    inputs = sample(ours)
    for layer in (ours, theirs):
        layer(*inputs)
        layer.weight_hh_l0.data.mul_(-2)
        nn.utils.parametrizations.weight_norm(layer, "weight_ih_l0")
        layer.parametrizations.weight_ih_l0.original0.data.mul_(3)
    assert_same(results(ours, inputs), results(theirs, inputs))


@pytest.mark.parametrize("form", ["dense", "packed"])
@each_kind
def test_autocast_gives_torchs_dtypes(kind, form):
    if kind == "lstm" and form == "dense" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("torch's own LSTM fails here, where oneDNN has no bfloat16")
    ours, theirs = pair(kind, dtype=torch.float32, num_layers=2)
    (x,) = sample(ours, form, with_hx=False)
    with torch.autocast("cpu", torch.bfloat16):
        for input in (x, x.to(torch.bfloat16)):
            torch.testing.assert_close(ours(input), theirs(input), atol=0.02, rtol=0)


@pytest.mark.parametrize(("kind", "share"), [("gru", 0.75), ("lstm", 1)])
def test_keeps_less_for_backward_than_torch(kind, share):
    ours, theirs = pair(kind)
    (x,) = sample(ours, with_hx=False)
    kept = [saved_bytes(lambda layer=layer: layer(x), [x, *layer.parameters()]) for layer in (ours, theirs)]
    assert 0 < kept[0] <= share * kept[1]


@pytest.mark.parametrize(
    ("kind", "form"),
    [("gru", "dense"), ("gru", "packed_sorted"), ("lstm", "dense"), ("projected", "packed"), ("rnn", "packed_sorted")],
)
def test_compiles_into_one_graph_for_every_length(kind, form):
    layer, _ = pair(kind, num_layers=2, bidirectional=True, batch_first=True)
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for steps, batch in ((11, 7), (300, 3)):
        inputs = sample(layer, form, with_hx=form == "packed", steps=steps, batch=batch)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(results(compiled, inputs), results(layer, inputs))
    assert 0 < counter.op_count < 40 * counter.frame_count * len(layer._STATE_NAMES)


@each_kind
def test_export_takes_any_length(kind):
    layer, _ = pair(kind, num_layers=2)
    dynamic = ({0: torch.export.Dim("steps"), 1: torch.export.Dim("batch")},)
    program = torch.export.export(layer, sample(layer, with_hx=False), dynamic_shapes=dynamic)
    inputs = sample(layer, with_hx=False, steps=9, batch=4)
    assert_same(program.module()(*inputs), layer(*inputs))


@each_kind
def test_per_sample_gradients(kind):
    ours, theirs = pair(kind, bidirectional=True)
    (x,) = sample(ours, with_hx=False)

    def loss(parameters, sequence):
        return torch.func.functional_call(ours, parameters, sequence)[0].sin().sum()

    got = torch.vmap(torch.func.grad(loss), in_dims=(None, 1))(dict(ours.named_parameters()), x)
    for index, sequence in enumerate(x.unbind(1)):
        expected = torch.autograd.grad(theirs(sequence)[0].sin().sum(), list(theirs.parameters()))
        assert_same(tuple(grad[index] for grad in got.values()), expected)


@each_kind
def test_gradient_penalty_matches_torch(kind):
    def penalty_grads(layer):
        (slope,) = torch.autograd.grad(floats(layer(x))[-1].sum(), x.data, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()), materialize_grads=True)

    ours, theirs = pair(kind, num_layers=2)
    (x,) = sample(ours, "packed", with_hx=False)
    assert_same(penalty_grads(ours), penalty_grads(theirs))


traces_quietly = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


@traces_quietly
@pytest.mark.parametrize(
    ("name", "options", "form", "dynamo"),
    [
        ("GRU", {}, "dense", True),
        ("GRU", {}, "dense", False),
        ("GRU", {"reset_after": False}, "packed_sorted", True),
        ("LSTM", {}, "dense", True),
        ("LSTM", {"bias": False}, "packed_sorted", False),
        ("LSTM", {"proj_size": 4}, "dense", False),
        ("LSTM", {"proj_size": 4}, "packed_sorted", True),
        ("RNN", {"nonlinearity": "relu"}, "dense", True),
        ("RNN", {}, "packed_sorted", False),
    ],
)
def test_onnx(name, options, form, dynamo):
    onnx, onnxruntime, _ = map(pytest.importorskip, ["onnx", "onnxruntime", "onnxscript"])

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = getattr(fusedops.nn, name)(FEATURES, WIDTH, 2, bidirectional=True, **options)

        def forward(self, x, hx, cx=None, batch_sizes=None):
            input = x if batch_sizes is None else PackedSequence(x, batch_sizes)
            return tuple(floats(self.layer(input, hx if cx is None else (hx, cx))))

    def tensors(**sizes):
        x, hx = sample(model.layer, form, **sizes)
        given = dict(zip(["x", "hx", "cx"], floats((x, hx)), strict=False))
        given |= {} if form == "dense" else {"batch_sizes": x.batch_sizes}
        return tree_map_only(torch.Tensor, torch.Tensor.detach, given)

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
        torch.onnx.export(model, (), file, kwargs=example, input_names=list(axes), dynamic_axes=axes, dynamo=False)
        proto = onnx.load_from_string(file.getvalue())
    assert [node.op_type for node in proto.graph.node].count(name) == 2
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    got = session.run(None, {name: tensor.numpy() for name, tensor in other.items()})
    torch.testing.assert_close(tuple(map(torch.from_numpy, got)), model(**other), atol=1e-5, rtol=1e-4)


@traces_quietly
@pytest.mark.parametrize("kind", ["lstm", "rnn"])
def test_onnx_of_pack_run_pad_takes_other_lengths(kind):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, _ = pair(kind, dtype=torch.float32, num_layers=2, bidirectional=True)

        def forward(self, x, lengths):
            out, last = self.layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
            return pad_packed_sequence(out)[0], *tree_leaves(last)

    model, file, axes = Model().eval(), io.BytesIO(), {"x": [0, 1], "lengths": [0]}
    example = torch.randn(5, 3, FEATURES), torch.tensor([3, 5, 2])
    torch.onnx.export(model, example, file, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    other = {"x": torch.randn(7, 4, FEATURES), "lengths": torch.tensor([2, 7, 1, 6])}
    got = onnxruntime.InferenceSession(file.getvalue()).run(None, {name: x.numpy() for name, x in other.items()})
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


def test_wrong_states_of_an_lstm():
    (ours, theirs), x, state = pair("lstm"), torch.zeros(4, 3, FEATURES).double(), torch.zeros(1, 3, WIDTH).double()
    with pytest.raises(RuntimeError, match=r"LSTM: hx\[1\] must have shape \[1, 3, 18\], got \[1, 2, 18\]"):
        ours(x, (state, state[:, :2]))
    for hx in (state, (state,), (state, None), (state, state, state)):
        with pytest.raises(Exception) as stock:
            theirs(x, hx)
        with pytest.raises(stock.type, match=re.escape(str(stock.value))):
            ours(x, hx)


def test_wrong_options():
    with pytest.raises(ValueError, match="nonlinearity must be 'tanh' or 'relu', got 'gelu'"):
        fusedops.nn.RNN(FEATURES, WIDTH, nonlinearity="gelu")
    with pytest.raises(ValueError, match="proj_size has to be smaller than hidden_size"):
        fusedops.nn.LSTM(FEATURES, WIDTH, proj_size=WIDTH)
    with pytest.raises(TypeError, match="reset_after must be a bool, got str"):
        fusedops.nn.GRU(FEATURES, WIDTH, reset_after="no")
    with pytest.raises(ValueError, match="dropout"):
        fusedops.nn.GRU(FEATURES, WIDTH, 2, dropout=1.5)

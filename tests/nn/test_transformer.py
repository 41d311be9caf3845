"""FeedForward and the two transformer layers, against torch's layers."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedops
from tests.contract.checks import assert_identical, assert_same
from tests.nn.checks import (
    HEADS,
    HIDDEN,
    WIDTH,
    assert_matches,
    never_unfused,
    patched_copy,
    randomized,
    results,
    sample,
)
from tests.op_calls import RecordCalls

pytestmark = never_unfused

THREE_FLAGS = list(itertools.product([False, True], repeat=3))
ONE_CALL = {"feedforward": 1}
PADDING = torch.arange(6) >= torch.tensor([[6], [2], [4]])


def pair(name, **options):
    options = {"dropout": 0.0, **options}
    theirs = randomized(getattr(nn, name)(WIDTH, HEADS, HIDDEN, **options))
    ours = getattr(fusedops.nn, name)(WIDTH, HEADS, HIDDEN, dtype=torch.float64, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def sequences(length, batch_first):
    return sample(3, length, WIDTH) if batch_first else sample(length, 3, WIDTH)


class SecondHalf(nn.TransformerEncoderLayer):
    """torch's layer, without the attention and its norm."""

    def __init__(self, **options):
        super().__init__(WIDTH, HEADS, HIDDEN, **options)
        del self.self_attn, self.norm1

    def forward(self, x):
        return x + self._ff_block(self.norm2(x)) if self.norm_first else self.norm2(x + self._ff_block(x))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    ("name", "function"), [("relu", F.relu), ("gelu", F.gelu), ("gelu_tanh", nn.GELU("tanh")), ("silu", F.silu)]
)
def test_feedforward_is_half_of_torchs_layer(name, function, norm_first):
    for bias in (False, True):
        options = {"dropout": 0.0, "layer_norm_eps": 0.01, "norm_first": norm_first, "bias": bias}
        theirs = randomized(SecondHalf(activation=function, **options))
        ours = fusedops.nn.FeedForward(WIDTH, HIDDEN, activation=name, **options).double()
        ours.load_state_dict(theirs.state_dict())
        theirs.load_state_dict(ours.state_dict())
        assert_matches(ours, theirs, sample(3, 6, WIDTH), calls=ONE_CALL)


@pytest.mark.parametrize("options", THREE_FLAGS)
def test_feedforward_gives_the_same_with_its_children_called(options):
    options = dict(zip(("norm_first", "layer_norm", "add_residual"), options, strict=True))
    layer, x = randomized(fusedops.nn.FeedForward(WIDTH, HIDDEN, 0.0, **options)), sample(5, WIDTH)
    assert any("norm2" in key for key in layer.state_dict()) == options["layer_norm"]
    fused = results(layer, x)
    layer.linear1.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="FeedForward runs unfused, because `linear1` has hooks"):
        assert_same(results(layer, x), fused)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_parameters_run_under_autocast(dtype):
    layer, x = fusedops.nn.FeedForward(WIDTH, HIDDEN, 0.0, dtype=dtype), torch.randn(5, WIDTH)
    with torch.autocast("cpu", torch.bfloat16):
        assert_identical(layer(x), layer.float()(x))


def test_a_block_that_changes_the_width_runs_unfused():
    layer = fusedops.nn.FeedForward(WIDTH, HIDDEN, layer_norm=False, add_residual=False)
    layer.linear2 = nn.Linear(HIDDEN, 3)
    with pytest.warns(UserWarning, match="`linear2` does not return to the width of the input"):
        assert layer(torch.randn(5, WIDTH)).shape == (5, 3)


def test_feedforward_names_its_activations():
    with pytest.raises(ValueError, match=r"activation must be callable or one of \['relu', .* got 'swish'"):
        fusedops.nn.FeedForward(WIDTH, activation="swish")


@pytest.mark.parametrize(("norm_first", "batch_first", "bias"), THREE_FLAGS)
def test_encoder_layer_matches_torch(norm_first, batch_first, bias):
    ours, theirs = pair("TransformerEncoderLayer", norm_first=norm_first, batch_first=batch_first, bias=bias)
    src, causal = sequences(6, batch_first), torch.ones(6, 6, dtype=torch.bool).triu(1)
    for masks in ({}, {"src_key_padding_mask": PADDING}, {"src_mask": causal, "is_causal": True}):
        assert_matches(ours, theirs, src, calls=ONE_CALL, **masks)
    assert_matches(ours, theirs, sample(6, WIDTH), sample(6, 6), calls=ONE_CALL)


@pytest.mark.parametrize(("norm_first", "batch_first", "bias"), THREE_FLAGS)
def test_decoder_layer_matches_torch(norm_first, batch_first, bias):
    options = {"norm_first": norm_first, "batch_first": batch_first, "bias": bias, "activation": "gelu"}
    ours, theirs = pair("TransformerDecoderLayer", **options)
    tgt, memory = sequences(4, batch_first), sequences(6, batch_first)
    every_mask = {
        "tgt_mask": torch.ones(4, 4, dtype=torch.bool).triu(1),
        "memory_mask": torch.ones(4, 6, dtype=torch.bool).triu(2),
        "tgt_key_padding_mask": PADDING[:, :4],
        "memory_key_padding_mask": PADDING,
        "tgt_is_causal": True,
    }
    for masks in ({}, every_mask):
        assert_matches(ours, theirs, tgt, memory, calls=ONE_CALL, **masks)


@pytest.mark.parametrize("name", ["TransformerEncoderLayer", "TransformerDecoderLayer"])
def test_same_initialisation_and_checkpoints(name):
    layers = []
    for library in (fusedops.nn, nn):
        torch.manual_seed(0)
        layers.append(getattr(library, name)(WIDTH, HEADS, HIDDEN))
    ours, theirs = layers
    assert_identical(ours.state_dict(), theirs.state_dict())
    assert repr(ours) == repr(theirs)
    theirs.load_state_dict(randomized(ours).float().state_dict())
    assert_identical(ours.state_dict(), theirs.state_dict())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padding", [None, PADDING], ids=["dense", "nested"])
def test_inference_matches_torchs_fast_path(padding):
    ours, theirs = (
        nn.TransformerEncoder(layer, 2).eval() for layer in pair("TransformerEncoderLayer", batch_first=True)
    )
    src = sample(3, 6, WIDTH)
    with torch.no_grad():
        expected = theirs(src, src_key_padding_mask=padding)
        assert padding is None or not expected[padding].any()  # which shows that the layers got a nested tensor
        for encoder in (ours, patched_copy(theirs)):
            with RecordCalls() as record:
                assert_same(encoder(src, src_key_padding_mask=padding), expected)
            assert record.count("feedforward") == 2


def test_inference_sees_a_wrapped_child():
    """torch's own fast path would read `linear1.weight`, and miss what the wrapper adds."""

    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    ours, theirs = pair("TransformerEncoderLayer", batch_first=True)
    ours.linear1.__class__ = theirs.linear1.__class__ = Doubled
    src = sample(3, 6, WIDTH)
    with torch.no_grad(), pytest.warns(UserWarning, match="`linear1` is a .*Doubled"):
        assert_same(ours.eval()(src), theirs.train()(src))


def test_a_subclass_keeps_its_own_feedforward():
    class Negated(fusedops.nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return -super()._ff_block(x)

    layer, src = randomized(Negated(WIDTH, HEADS, HIDDEN, 0.0)), sample(6, 3, WIDTH)
    with pytest.warns(UserWarning, match="`_ff_block` is overridden"):
        assert_same(layer(src), nn.TransformerEncoderLayer.forward(layer, src))


def test_an_activation_with_no_kernel_runs_unfused():
    ours, theirs = pair("TransformerEncoderLayer", activation=torch.tanh)
    with pytest.warns(UserWarning, match="`activation` is not relu, gelu or silu"):
        assert_matches(ours, theirs, sample(6, 3, WIDTH), calls={"feedforward": 0})


@pytest.mark.parametrize(
    ("name", "dropouts", "norm"),
    [
        ("TransformerEncoderLayer", ("dropout", "dropout2"), "norm2"),
        ("TransformerDecoderLayer", ("dropout", "dropout3"), "norm3"),
    ],
)
def test_rates_modes_and_epsilons_are_read_at_each_call(name, dropouts, norm):
    ours, theirs = pair(name)
    inputs = [sample(6, 3, WIDTH)] * (2 if "Decoder" in name else 1)
    for layer in (ours, theirs):
        layer(*inputs)
        getattr(layer, norm).eps = 0.5
    for dropout in dropouts:
        for training in (True, False):
            for layer in (ours, theirs):
                getattr(layer, dropout).train(training).p = 1.0  # the one rate at which both draw the same mask
            assert_matches(ours, theirs, *inputs, calls=ONE_CALL)


def test_dropout_drops_at_its_rate_and_follows_the_seed():
    layer = fusedops.nn.FeedForward(WIDTH, HIDDEN, 0.25, layer_norm=False, add_residual=False)
    x = torch.randn(1000, WIDTH)
    torch.manual_seed(1)
    first, second = layer(x), layer(x)
    torch.manual_seed(1)
    assert torch.equal(layer(x), first) and not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("transposed", [False, True], ids=["contiguous", "transposed"])
def test_a_nested_input_gives_each_sequence_its_own_result_and_gradient(transposed):
    block = fusedops.nn.FeedForward(8, 16, dropout=0.0, dtype=torch.float64)
    sequences = [torch.randn(2, length, 8, dtype=torch.float64, requires_grad=True) for length in (3, 0, 5)]
    arrange = (lambda x: x.transpose(-2, -3)) if transposed else (lambda x: x)
    got = block(arrange(torch.nested.as_nested_tensor(sequences))).unbind()
    expected = tuple(block(arrange(sequence)) for sequence in sequences)
    upstream = [torch.randn_like(each) for each in expected]
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(outs, sequences, upstream) for outs in (got, expected)))

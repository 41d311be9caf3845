"""What stock modules take beside plain floating-point tensors and numbers, and what the report then says."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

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
from tests.patching import folding

pytestmark = never_unfused


def built_gru(stock):
    layer = fusedops.nn.GRU(stock.input_size, stock.hidden_size, stock.num_layers, dtype=stock.weight_ih_l0.dtype)
    layer.load_state_dict(stock.state_dict())
    return layer


both_grus = pytest.mark.parametrize("ours", [patched_copy, built_gru])


def encoder_layer():
    return randomized(nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN, 0.0))


def attention():
    return randomized(folding.Attention(WIDTH, WIDTH, WIDTH, 4, HEADS))


@both_grus
def test_a_complex_gru_runs_torchs_code(ours):
    stock, x = nn.GRU(3, 4, 2, dtype=torch.complex128), torch.randn(5, 2, 3, dtype=torch.complex128)
    layer = ours(stock)
    assert fusedops.patch(layer).skipped == {"": "it holds a tensor of torch.complex128"}
    with pytest.warns(UserWarning, match="GRU runs unfused, because it holds a tensor of torch.complex128"):
        assert_matches(layer, stock, x.requires_grad_(), calls={"gru": 0})


@both_grus
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("form", [lambda x: x, lambda x: pack_sequence([x])], ids=["dense", "packed"])
def test_a_wrong_input_dtype_gives_torchs_error(ours, dtype, form):
    stock, x = nn.GRU(3, 4), form(torch.ones(5, 3, dtype=dtype))
    with pytest.raises(ValueError, match="dtype") as expected:
        stock(x)
    with pytest.raises(ValueError, match="dtype") as got:
        ours(stock)(x)
    assert str(got.value) == str(expected.value)


@both_grus
def test_a_wrong_dtype_of_the_first_states_gives_torchs_error(ours):
    stock, inputs = nn.GRU(3, 4), (torch.ones(5, 3), sample(1, 4))
    with pytest.raises(RuntimeError, match="dtype") as expected:
        stock(*inputs)
    with pytest.raises(RuntimeError, match="dtype") as got:
        ours(stock)(*inputs)
    assert str(got.value) == str(expected.value)


def test_a_wrong_input_dtype_is_a_value_error_for_paddles_cell_too():
    with pytest.raises(ValueError, match=r"input must have the weights' dtype, torch\.float32, got torch\.float64"):
        fusedops.nn.GRU(3, 4, reset_after=False)(sample(5, 3))


@both_grus
def test_packed_sequences_pick_their_first_states(ours):
    stock, packed = randomized(nn.GRU(3, 4)), pack_sequence([sample(2, 3), sample(5, 3)], enforce_sorted=False)
    spare = sample(1, 3, 4)
    assert_same(ours(stock)(packed, spare), stock(packed, spare))
    message = None if ours is patched_copy else r"hx must have shape \[1, 2, 4\], got \[1, 1, 4\]"
    with pytest.raises(RuntimeError, match=message):
        ours(stock)(packed, sample(1, 1, 4))


@pytest.mark.parametrize("number", [torch.tensor, np.float32, int, bool])
def test_rates_and_epsilons_may_be_any_kind_of_number(number):
    stock = encoder_layer()
    for rates in ((1.0, 0.0), (0.0, 1.0)):
        stock.dropout.p, stock.dropout2.p = map(number, rates)
        stock.norm2.eps = number(1.0)
        calls = {"feedforward": int(number is not torch.tensor)}  # a tensor's value could change unseen
        assert_matches(patched_copy(stock), stock, sample(5, 3, WIDTH), calls=calls)


def test_a_rate_in_a_tensor_is_read_at_each_call():
    layer, x = randomized(fusedops.nn.FeedForward(WIDTH, HIDDEN, 0.0, layer_norm=False)), sample(5, WIDTH)
    layer.dropout2.p = torch.tensor(0.0)
    assert not torch.equal(layer(x), x)
    layer.dropout2.p.fill_(1.0)
    assert_identical(layer(x), x)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="`dropout2.p` is not a plain number"):
        assert_identical(torch.compile(layer, backend="eager")(x), x)


def test_a_grus_rate_may_be_a_tensor():
    stock = randomized(nn.GRU(3, 4, 2))
    stock.dropout = torch.tensor(1.0)
    assert_matches(patched_copy(stock), stock, sample(5, 2, 3), calls={"gru_layer": 2})


def test_a_rate_out_of_range_gives_torchs_error():
    layer = patched_copy(encoder_layer())
    layer.dropout.p = 1.5
    with pytest.raises(ValueError, match="dropout probability has to be between 0 and 1"):
        layer(sample(5, WIDTH))


def from_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.detach().clone()


def test_a_mask_from_inference_mode_trains_fused_and_is_not_expanded():
    stock, x = attention(), sample(3, 7, WIDTH)
    mask = from_inference_mode(sample(3, 1, 1, 7)).expand(3, HEADS, 7, 7)
    assert_matches(patched_copy(stock), stock, x, x, [mask, sample(7, 7)], calls={"gate_attention": 1})
    with RecordCalls() as record:
        patched_copy(stock)(x, x, [mask])
    (given,) = [x for argument in record.calls[0].args if isinstance(argument, list) for x in argument]
    assert given.untyped_storage().nbytes() == mask.untyped_storage().nbytes()


def test_a_frozen_layer_takes_input_and_biases_from_inference_mode():
    frozen = randomized(nn.Linear(WIDTH, 12)).requires_grad_(False)
    frozen.bias = nn.Parameter(from_inference_mode(frozen.bias), requires_grad=False)
    stock = nn.Sequential(frozen, nn.GELU(), randomized(nn.Linear(12, WIDTH)))
    x = from_inference_mode(sample(5, WIDTH))
    expected = [[tensor.clone() for tensor in part] for part in results(stock, x)]
    assert fusedops.patch(stock).fused
    assert_same(results(stock, x), expected)


def test_lengths_from_inference_mode():
    stock, rows, batch_sizes = randomized(nn.GRU(3, 4)), sample(6, 3), torch.tensor([3, 2, 1])
    packed = PackedSequence(rows, from_inference_mode(batch_sizes))
    assert_matches(patched_copy(stock), stock, packed, calls={"gru_layer": 1})
    weight = sample(1, 3)
    outs = (fusedops.gru(rows, lengths, weight) for lengths in (batch_sizes, packed.batch_sizes))
    assert_identical(*(torch.autograd.grad(out.sum(), weight) for out in outs))


def test_the_report_follows_the_last_call():
    layer, x = patched_copy(attention()), sample(7, WIDTH)
    with pytest.warns(UserWarning, match="`window`"):
        layer(x, x, window=3)
    report = fusedops.patch(layer)
    assert (report.fused, report.skipped) == ({}, {"": "in its last call, it was called with `window`"})
    layer(x, x)
    assert fusedops.patch(layer).fused == {"": "Attention"}


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda: fusedops.nn.FeedForward(WIDTH, HIDDEN), 1),
        (lambda: fusedops.nn.GateAttention(WIDTH, WIDTH, WIDTH, 4, HEADS), 2),
        (lambda: fusedops.nn.GRU(WIDTH, 4), 1),
        (lambda: fusedops.nn.TransformerDecoderLayer(WIDTH, HEADS, HIDDEN), 2),
        (lambda: nn.GRU(WIDTH, 4), 1),
        (lambda: nn.TransformerEncoderLayer(WIDTH, HEADS, HIDDEN), 1),
    ],
)
def test_the_report_covers_every_layer(build, inputs):
    layer, x = build(), torch.randn(5, WIDTH)
    fused = {"": type(layer).__name__}
    assert fusedops.patch(layer).fused == fused
    with pytest.warns(UserWarning, match="its input is a Tagged"):
        layer(*[x.as_subclass(Tagged)] * inputs)
    assert fusedops.patch(layer).skipped == {"": "in its last call, its input is a Tagged"}
    layer(*[x] * inputs)
    assert fusedops.patch(layer).fused == fused


def test_the_report_drops_an_obstacle_that_has_gone():
    layer = fusedops.nn.FeedForward(WIDTH, HIDDEN)
    with layer.linear2.register_forward_hook(lambda *_: None), pytest.warns(UserWarning, match="has hooks"):
        layer(torch.randn(5, WIDTH))
        assert fusedops.patch(layer).skipped == {"": "`linear2` has hooks"}
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert fusedops.patch(layer).skipped == {"": "hooks are registered for all modules"}
    assert not fusedops.patch(layer).skipped


def test_the_report_reads_no_weight_that_is_computed_or_absent():
    class Unread(nn.Module):
        def forward(self, weight):
            raise AssertionError

    gru, feedforward = patched_copy(nn.GRU(3, 4)), fusedops.nn.FeedForward(WIDTH, HIDDEN)
    nn.utils.parametrize.register_parametrization(gru, "weight_hh_l0", nn.Identity())
    gru.parametrizations.weight_hh_l0[0] = Unread()
    del feedforward.linear1.weight
    assert fusedops.patch(nn.Sequential(gru, feedforward)).skipped == {"1": "`linear1` has no weight"}

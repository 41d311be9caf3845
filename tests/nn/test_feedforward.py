"""GatedFeedForward against Llama's layer, and the dropout rates of both feed-forwards."""

import copy
import pickle

import pytest
import torch

import fusedops
from tests.contract.checks import assert_identical, assert_same
from tests.nn.checks import HIDDEN, WIDTH, assert_matches, never_unfused, randomized, results, sample

pytestmark = never_unfused


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("activation", "their_name"),
    [("silu", "silu"), ("gelu", "gelu"), ("gelu_tanh", "gelu_pytorch_tanh"), ("relu", "relu")],
)
def test_the_gated_layer_replaces_llamas(activation, their_name, bias):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_attention_heads": 2}
    theirs = randomized(llama.LlamaMLP(llama.LlamaConfig(hidden_act=their_name, mlp_bias=bias, **sizes)))
    ours = fusedops.nn.GatedFeedForward(WIDTH, HIDDEN, activation=activation, bias=bias, dtype=torch.float64)
    ours.load_state_dict(theirs.state_dict())
    assert_matches(ours, theirs, sample(3, 6, WIDTH), calls={"gated_feedforward": 1})


def test_the_gated_layer_gives_the_same_with_its_children_called():
    layer, x = randomized(fusedops.nn.GatedFeedForward(WIDTH, HIDDEN, bias=True)), sample(5, WIDTH)
    fused = results(layer, x)
    assert fusedops.patch(layer).fused == {"": "GatedFeedForward"}
    layer.up_proj.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="GatedFeedForward runs unfused, because `up_proj` has hooks"):
        assert_same(results(layer, x), fused)


def test_the_gated_layer_is_copied_compiled_and_exported():
    layer = fusedops.nn.GatedFeedForward(WIDTH, HIDDEN, device="meta").to_empty(device="cpu")
    layer, x = randomized(layer), sample(5, WIDTH)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), compiled):
        assert_identical(results(other, x), results(layer, x))
    assert_identical(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_the_gated_layer_names_its_activations():
    with pytest.raises(ValueError, match=r"GatedFeedForward: activation must be callable or one of .* got 'swish'"):
        fusedops.nn.GatedFeedForward(WIDTH, HIDDEN, activation="swish")


def share_of_zeros(layer, last):
    """With the identity for `last`, the result shows the mask of the hidden layer."""
    torch.nn.init.eye_(last.weight)
    return (layer(torch.randn(2000, WIDTH)) == 0).float().mean().item()


def test_the_hidden_layer_has_a_rate_of_its_own():
    options = {"activation": "silu", "bias": False, "layer_norm": False, "add_residual": False}
    plain = fusedops.nn.FeedForward(WIDTH, WIDTH, 0.0, activation_dropout=0.25, **options)
    gated = fusedops.nn.GatedFeedForward(WIDTH, WIDTH, 0.25)
    for layer, last in ((plain, plain.linear2), (gated, gated.down_proj)):
        assert share_of_zeros(layer, last) == pytest.approx(0.25, abs=0.02)
        assert share_of_zeros(layer.eval(), last) == 0
    assert fusedops.nn.FeedForward(WIDTH, HIDDEN, 0.3).dropout.p == 0.3


@pytest.mark.parametrize("cls", [fusedops.nn.FeedForward, fusedops.nn.GatedFeedForward])
def test_a_ring_id_is_no_process_group(cls):
    with pytest.raises(TypeError, match=f"{cls.__name__}: `process_group` must be a ProcessGroup"):
        cls(WIDTH, HIDDEN, process_group=0)

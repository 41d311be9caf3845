"""The modules that a release stores. Pickles name the classes here, so they keep their names."""

import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers.models.esm.modeling_esmfold import EsmFoldAttention

import fusedops

# The library that PluginCalls calls: the release's tests/sdk/plugins/features.cpp.
plugin = None


def use_plugin(ops):
    global plugin
    plugin = ops
    ops.by_rule.set_grad(lambda x, grad_out: 3 * x * x * grad_out)
    ops.add.set_grad(fusedops.composite.add_grad)
    ops.add.set_infer(lambda x, y: x.new_empty(torch.broadcast_shapes(x.shape, y.shape)))


def load_plugin(release):
    return fusedops.load("released", [release / "tests/sdk/plugins/features.cpp"], extra_cflags=["-O0"])


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def parameters(**shapes):
    return nn.ParameterDict({name: torch.empty(shape) for name, shape in shapes.items()})


class PluginCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = parameters(weight=(8, 4), bias=(4,))

    def forward(self, x):
        bias = self.weights["bias"]
        y = plugin.sine(plugin.linear(x, self.weights["weight"], bias))
        return *plugin.products([y, x], [plugin.by_rule(y), x]), torch.ops.released.cube(plugin.add(bias, y))


class InPlacePluginCalls(nn.Module):
    def forward(self, x):
        y, z = x.sin(), x.cos()
        return plugin.double_all_([plugin.cube_(y)], z, x)[2], y, z


class Functions(nn.Module):
    """The ops and options that no layer reaches."""

    def __init__(self):
        super().__init__()
        self.feedforward = parameters(linear1_weight=(8, 12), linear2_weight=(12, 8), linear1_bias=12, ln1_scale=8)
        self.gru = parameters(weight=(2, 6), bias=(1, 6))

    def forward(self, x, lengths, seed):
        options = {"activation": "gelu", "pre_layer_norm": True, "training": False}
        return (
            fusedops.fused_feedforward(x, **dict(self.feedforward.items()), **options),
            fusedops.gru(x[0, :, :6], lengths, **dict(self.gru.items()), is_reverse=True),
            torch.ops.fusedops.dropout_add_norm(x, residual=x.sin(), seed=seed, dropout_rate=0.5, ln=True),
        )


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = parameters(scale=8, head=(6, 8))

    def forward(self, x, target):
        functional = fusedops.nn.functional
        x = functional.rms_norm(x, [8], self.weights["scale"])
        rows = functional.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True).flatten(0, 1)
        return (
            functional.cross_entropy(rows, target.flatten(), label_smoothing=0.1),
            functional.linear_cross_entropy(rows, self.weights["head"], target.flatten()),
        )


class AttentionCall(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, x, bias):
        return self.attention(x, x, [bias])


class BertCall(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_hidden_layers": 1}
        self.encoder = transformers.BertModel(transformers.BertConfig(vocab_size=4, **sizes)).encoder

    def forward(self, x):
        return self.encoder(x).last_hidden_state


def patched(module):
    assert fusedops.patch(module).fused
    return module


def subjects():
    """By name: a module in float64 with random weights, and its inputs."""
    torch.manual_seed(0)
    x, bias = randn(3, 5, 8), randn(1, 2, 5, 5)
    made = {
        "plugin": (PluginCalls(), x),
        "plugin_in_place": (InPlacePluginCalls(), x),
        "functions": (Functions(), x, torch.tensor([2, 0, 3]), torch.tensor(7)),
        "feedforward": (fusedops.nn.FeedForward(8, 12, activation="silu"), x),
        "gate_attention": (AttentionCall(fusedops.nn.GateAttention(8, 8, 8, 4, 2)), x, bias),
        "gru": (fusedops.nn.GRU(8, 4, 2, bidirectional=True, reset_after=False), x),
        "encoder_layer": (fusedops.nn.TransformerEncoderLayer(8, 2, 12, norm_first=True), x),
        "decoder_layer": (fusedops.nn.TransformerDecoderLayer(8, 2, 12), x, x.sin()),
        "patched_gru": (patched(nn.GRU(8, 4, batch_first=True)), x),
        "patched_encoder_layer": (patched(nn.TransformerEncoderLayer(8, 2, 12, activation="gelu")), x),
        "patched_bert": (patched(BertCall()), x),
        "patched_esmfold": (patched(AttentionCall(EsmFoldAttention(8, 8, 8, 4, 2))), x, bias),
    }
    if fusedops.__version__ != "0.1.0":  # that release stores with this file too
        made |= {
            "functional": (Functional(), x, torch.tensor([[0, 5, -100, 2, 1]] * 3)),
            "gated_feedforward": (fusedops.nn.GatedFeedForward(8, 12, bias=True), x),
            "lstm": (fusedops.nn.LSTM(8, 4, 2, bidirectional=True, proj_size=3), x),
            "rnn": (fusedops.nn.RNN(8, 4), x),
            "patched_lstm": (patched(nn.LSTM(8, 4, batch_first=True)), x),
        }
        from tests.released import since_0_3

        made |= since_0_3.subjects()
    for module, *_ in made.values():
        for parameter in module.double().eval().parameters():
            nn.init.normal_(parameter, std=0.3)
    return {name: (module, tuple(inputs)) for name, (module, *inputs) in made.items()}


def results(module, inputs):
    """The outputs, and the gradients of the inputs and of the parameters."""
    inputs = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    leaves = {f"input {index}": tensor for index, tensor in enumerate(inputs) if tensor.requires_grad}
    leaves |= dict(module.named_parameters())
    outputs = tree_leaves(module(*inputs))
    gradients = torch.autograd.grad(sum(output.sin().sum() for output in outputs), list(leaves.values()))
    return {"outputs": [output.detach() for output in outputs], "gradients": dict(zip(leaves, gradients, strict=True))}

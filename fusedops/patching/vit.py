"""ViT's layer in transformers 4, whose feed-forward is the end of `forward` and lies in three children."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.nn._bypass import child_obstacle, find
from fusedops.nn._feedforward_block import FeedForwardBlock
from fusedops.nn._size_rules import TOO_SMALL, is_small_inference
from fusedops.nn._unfused_calls import note_left_alone, note_unfused
from fusedops.patching import bytecode, trials

_MODULE = "transformers.models.vit.modeling_vit"
LAYER = f"{_MODULE}.ViTLayer"

_HOLDERS = (("intermediate", f"{_MODULE}.ViTIntermediate"), ("output", f"{_MODULE}.ViTOutput"))
_HALF = FeedForwardBlock(
    "intermediate.dense",
    "output.dense",
    "intermediate.intermediate_act_fn",
    dropout2="output.dropout",
    norm="layernorm_after",
    norm_first=True,
    add_residual=True,
)
_WIDTH, _HIDDEN = 4, 6  # of the trial


def has_old_layout(cls: Any) -> bool:
    """transformers 5 keeps the name, and has a child that the tracer recognises."""
    return "intermediate" in bytecode.names_in(inspect.unwrap(cls.forward).__code__)


class LayerBlock:
    def obstacle(self, module: nn.Module) -> str | None:
        return _holders_obstacle(module) or _HALF.obstacle(module)

    def run(self, module: nn.Module, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) not in (1, 2):
            note_left_alone(module, "it was called with other arguments than its input and a head mask")
            return original(module, *args, **kwargs)
        if is_small_inference(module, args[0], _HALF.operator):
            note_left_alone(module, TOO_SMALL)
            return original(module, *args)
        if obstacle := _holders_obstacle(module):
            out = original(module, *args)
            note_unfused(module, obstacle, self.obstacle)
            return out
        return _HALF.run(module, _unfused_half, _attention_half(module, *args), self.obstacle)


def _holders_obstacle(layer: nn.Module) -> str | None:
    for name, cls in _HOLDERS:
        if obstacle := child_obstacle(name, find(layer, (name,)), (cls,)):
            return obstacle
    return None


def _attention_half(layer: Any, x: Tensor, head_mask: Tensor | None = None) -> Tensor:
    out: Tensor = layer.attention(layer.layernorm_before(x), head_mask) + x
    return out


def _unfused_half(layer: Any, x: Tensor) -> Tensor:
    out: Tensor = layer.output(layer.intermediate(layer.layernorm_after(x)), x)
    return out


def try_layer(module: nn.Module, training: bool) -> str | None:
    """On a miniature. Attention is called as it is, so any function can stand for it."""
    draw = trials.Draw(torch.float64)
    small = trials.replica(module, draw, [name for name, _ in _HOLDERS], training, shrink=True)
    for owner, name, layer in (
        (small, "layernorm_before", nn.LayerNorm(_WIDTH, device="meta")),
        (small, "layernorm_after", nn.LayerNorm(_WIDTH, device="meta")),
        (small.intermediate, "dense", nn.Linear(_WIDTH, _HIDDEN, device="meta")),
        (small.output, "dense", nn.Linear(_HIDDEN, _WIDTH, device="meta")),
        (small.output, "dropout", nn.Identity()),
    ):
        owner._modules[name] = trials.replica(layer, draw)
    vars(small)["attention"] = lambda x, head_mask: x.sin() * head_mask
    vars(small.intermediate)["intermediate_act_fn"] = torch.relu

    def formula(x: Tensor, head_mask: Tensor) -> Any:
        x = _attention_half(small, x, head_mask)
        return x + small.output.dense(small.intermediate.dense(small.layernorm_after(x)).relu())

    return trials.disagreement(small.forward, formula, [draw(2, 3, _WIDTH), draw(_WIDTH)], draw.parameters)

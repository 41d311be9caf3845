"""The classes that `patch` knows by their full names, because their code is too much for the tracer to follow.

A name is not trusted: each is tried against its own code before it is patched.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.nn import transformer
from fusedops.nn._attention_block import AttentionBlock, linears_of
from fusedops.nn._bypass import weight_and_bias
from fusedops.ops.gate_attention.formula import attend, split_heads
from fusedops.patching import trials, vit


class Block(Protocol):
    def obstacle(self, module: nn.Module) -> str | None:
        """Why the module cannot run fused as it is now, if it cannot."""

    def run(self, module: nn.Module, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for `original`, the module's own method."""


def _like_openfold(name: str, **differences: Any) -> dict[str, Block]:
    return {name: AttentionBlock(name, **differences)}


KNOWN_BLOCKS: dict[str, Block] = {
    transformer.ENCODER_LAYER: transformer.TorchLayerBlock(transformer.TransformerEncoderLayer.forward, "src"),
    transformer.DECODER_LAYER: transformer.TorchLayerBlock(transformer.TransformerDecoderLayer.forward, "tgt"),
    vit.LAYER: vit.LayerBlock(),
    **_like_openfold("transformers.models.esm.modeling_esmfold.EsmFoldAttention"),
    **_like_openfold("openfold.model.primitives.Attention"),
    **_like_openfold("openfold3.core.model.primitives.attention.Attention"),
    **_like_openfold("protenix.model.triangular.layers.Attention"),
    **_like_openfold("protenix.model.modules.primitives.Attention", heads="num_heads", single_bias="attn_bias"),
}

_verdicts: dict[Any, str | None] = {}


def known_name(cls: type) -> str | None:
    for base in cls.__mro__:
        name = f"{base.__module__}.{base.__qualname__}"
        if name in KNOWN_BLOCKS and (name != vit.LAYER or vit.has_old_layout(base)):
            return name
    return None


def disagreement(module: nn.Module, block: Block) -> str | None:
    """How the module's own code differs from what `block` computes. Tried once for each class and configuration."""
    cls: Any = type(module)
    methods = tuple(getattr(cls, name, None) for name in ("forward", "_prep_qkv", "_wrap_up", "_ff_block"))
    key = cls, methods, trials.settings(module)
    if key not in _verdicts:
        if isinstance(block, AttentionBlock):
            verdicts = (functools.partial(_try_attention, module, block, training) for training in (True, False))
        elif isinstance(block, vit.LayerBlock):
            verdicts = (functools.partial(vit.try_layer, module, training) for training in (True, False))
        else:
            verdicts = (functools.partial(_try_torch_layer, module, training) for training in (True, False))
        _verdicts[key] = next(filter(None, map(trials.in_isolation, verdicts)), None)
    return _verdicts[key]


def _try_attention(module: nn.Module, block: AttentionBlock, training: bool) -> str | None:
    draw = trials.Draw(torch.float64)
    copy = trials.replica(module, draw, training=training)
    draw.parameters.clear()
    # What wraps a child for now, such as LoRA, is for the guards of each call to find.
    for name, linear in linears_of(module).items():
        plain = nn.Linear(linear.in_features, linear.out_features, linear.bias is not None, device="meta")
        copy._modules[name] = trials.replica(plain, draw)
    linears, heads = linears_of(copy), getattr(module, block.heads)

    def project(name: str, x: Tensor) -> Tensor:
        return F.linear(x, *weight_and_bias(linears[name]))

    def formula(q_x: Tensor, kv_x: Tensor, given: Any) -> Tensor:
        sources = ("linear_q", q_x), ("linear_k", kv_x), ("linear_v", kv_x)
        q, k, v = (split_heads(project(name, x), heads) for name, x in sources)
        attended = attend(q * q.shape[-1] ** -0.5, k, v, [given] if block.single_bias else given).flatten(-2)
        return project("linear_o", attended * project("linear_g", q_x).sigmoid() if "linear_g" in linears else attended)

    def original(q_x: Tensor, kv_x: Tensor, given: Any) -> Any:
        return copy.forward(q_x, kv_x, **{block.single_bias or "biases": given})

    bias = draw(2, heads, 3, 5)
    inputs = draw(2, 3, linears["linear_q"].in_features), draw(2, 5, linears["linear_k"].in_features)
    biases = bias if block.single_bias else [draw(2, 1, 1, 5), bias]
    return trials.disagreement(original, formula, (*inputs, biases), draw.parameters)


def _try_torch_layer(module: Any, training: bool) -> str | None:
    """On a small layer of torch's own class: a subclass keeps its methods, or is not patched."""
    is_decoder = isinstance(module, nn.TransformerDecoderLayer)
    stock: Any = nn.TransformerDecoderLayer if is_decoder else nn.TransformerEncoderLayer
    draw = trials.Draw(torch.float64)
    layer = trials.replica(stock(4, 2, 6, 0.0, norm_first=module.norm_first, device="meta"), draw, training=training)

    def half(layer: Any, x: Tensor) -> Tensor:
        norm = layer.norm3 if is_decoder else layer.norm2
        y = layer.linear2(layer.linear1(norm(x) if layer.norm_first else x).relu())
        return x + y if layer.norm_first else norm(x + y)

    def formula(*inputs: Any) -> Tensor:
        return half(
            layer, (transformer.decoder_attention if is_decoder else transformer.encoder_attention)(layer, *inputs)
        )

    inputs = [draw(3, 2, 4), draw(5, 2, 4)] if is_decoder else [draw(3, 2, 4)]
    return trials.disagreement(layer.forward, formula, inputs, draw.parameters)

"""Drop-ins for torch's transformer layers. Attention is torch's own, and the feed-forward half is fused."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fusedops.nn._feedforward_block import FeedForwardBlock
from fusedops.policy import outcomes
from fusedops.policy.guards import definer
from fusedops.policy.tools import call_as_fx_leaf, is_fx_leaf, refuse_script

_ENCODER_LAYER = "torch.nn.modules.transformer.TransformerEncoderLayer"
_DECODER_LAYER = "torch.nn.modules.transformer.TransformerDecoderLayer"

_BLOCKS = {
    (is_decoder, norm_first): FeedForwardBlock("linear1", "linear2", "activation", "dropout", *last, norm_first, True)
    for is_decoder, last in ((False, ("dropout2", "norm2")), (True, ("dropout3", "norm3")))
    for norm_first in (False, True)
}


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """A subclass of `torch.nn.TransformerEncoderLayer` with a fused feed-forward. Its attention is torch's own.

    It has torch's arguments, parameters, initialisation and results. In inference it takes the nested tensors that
    `nn.TransformerEncoder` makes of a padded batch. It never enters torch's whole-layer fast path, which reads the
    weights directly and so ignores a LoRA on `linear1` or `linear2`.
    """

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if is_fx_leaf(self, src):
            return call_as_fx_leaf(self, src, src_mask, src_key_padding_mask, is_causal)
        return _feedforward_half(self, _encoder_attention(self, src, src_mask, src_key_padding_mask, is_causal))

    def _obstacle(self) -> str | None:
        return _obstacle(self)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_script(self, patched=False)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """A subclass of `torch.nn.TransformerDecoderLayer` with a fused feed-forward. Its attention is torch's own.

    It has torch's arguments, parameters, initialisation and results.
    """

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        if is_fx_leaf(self, tgt):
            masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
            return call_as_fx_leaf(self, tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        own = (tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        cross = (memory_mask, memory_key_padding_mask, memory_is_causal)
        return _feedforward_half(self, _decoder_attention(self, tgt, memory, own, cross))

    def _obstacle(self) -> str | None:
        return _obstacle(self)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_script(self, patched=False)


def _encoder_attention(layer: Any, src: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool) -> Tensor:
    """All of the layer that comes before its feed-forward half."""
    mask, padding = _additive(mask, src), _additive(padding, src)
    if layer.norm_first:
        return src + layer._sa_block(layer.norm1(src), mask, padding, is_causal=is_causal)
    return layer.norm1(src + layer._sa_block(src, mask, padding, is_causal=is_causal))


def _decoder_attention(layer: Any, tgt: Tensor, memory: Tensor, own: Any, cross: Any) -> Tensor:
    """`own` and `cross` are the mask, the padding mask and the causal flag of each attention."""
    if layer.norm_first:
        x = tgt + layer._sa_block(layer.norm1(tgt), *own)
        return x + layer._mha_block(layer.norm2(x), memory, *cross)
    x = layer.norm1(tgt + layer._sa_block(tgt, *own))
    return layer.norm2(x + layer._mha_block(x, memory, *cross))


def _additive(mask: Tensor | None, src: Tensor) -> Tensor | None:
    """torch's layer hands its attention additive masks too, which keeps that on scaled_dot_product_attention."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=src.dtype).masked_fill_(mask, -torch.inf)


def _block_of(layer: Any) -> FeedForwardBlock:
    return _BLOCKS[isinstance(layer, nn.TransformerDecoderLayer), bool(layer.norm_first)]


def _obstacle(layer: nn.Module) -> str | None:
    return _override_obstacle(layer) or _block_of(layer).obstacle(layer)


def _override_obstacle(layer: nn.Module) -> str | None:
    return None if definer(layer, "_ff_block") in (_ENCODER_LAYER, _DECODER_LAYER) else "`_ff_block` is overridden"


def _feedforward_half(layer: Any, x: Tensor) -> Tensor:
    if obstacle := _override_obstacle(layer):
        outcomes.note_unfused(layer, obstacle, _obstacle)
        return _unfused_half(layer, x)
    return _block_of(layer).run(layer, _unfused_half, x)


def _unfused_half(layer: Any, x: Tensor) -> Tensor:
    # Not torch's whole forward: its inference fast path reads the weights directly, and would ignore a LoRA.
    norm = getattr(layer, str(_block_of(layer).norm))
    return x + layer._ff_block(norm(x)) if layer.norm_first else norm(x + layer._ff_block(x))

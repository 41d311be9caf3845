"""Drop-ins for torch's transformer layers. Attention is torch's own, and the feed-forward half is fused.

`fusedops.patch` lends these `forward` methods to torch's classes, so they use nothing that those lack.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fusedops.nn._bypass import definer, warn_unfused
from fusedops.nn._feedforward_block import FeedForwardBlock

ENCODER_LAYER = "torch.nn.modules.transformer.TransformerEncoderLayer"
DECODER_LAYER = "torch.nn.modules.transformer.TransformerDecoderLayer"

_BLOCKS = {
    (is_decoder, norm_first): FeedForwardBlock("linear1", "linear2", "activation", "dropout", *last, norm_first, True)
    for is_decoder, last in ((False, ("dropout2", "norm2")), (True, ("dropout3", "norm3")))
    for norm_first in (False, True)
}


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer`, with the same arguments, parameters and results."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        src_mask, src_key_padding_mask = _additive(src_mask, src), _additive(src_key_padding_mask, src)
        if self.norm_first:
            x = src + self._sa_block(self.norm1(src), src_mask, src_key_padding_mask, is_causal=is_causal)
        else:
            x = self.norm1(src + self._sa_block(src, src_mask, src_key_padding_mask, is_causal=is_causal))
        return _feedforward_half(self, x)


class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """`torch.nn.TransformerDecoderLayer`, with the same arguments, parameters and results."""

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
        own = (tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        cross = (memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        if self.norm_first:
            x = tgt + self._sa_block(self.norm1(tgt), *own)
            x = x + self._mha_block(self.norm2(x), *cross)
        else:
            x = self.norm1(tgt + self._sa_block(tgt, *own))
            x = self.norm2(x + self._mha_block(x, *cross))
        return _feedforward_half(self, x)


def _additive(mask: Tensor | None, src: Tensor) -> Tensor | None:
    """torch's layer hands its attention additive masks too, which keeps that on scaled_dot_product_attention."""
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=src.dtype).masked_fill_(mask, -torch.inf)


def block_of(layer: Any) -> FeedForwardBlock:
    return _BLOCKS[isinstance(layer, nn.TransformerDecoderLayer), bool(layer.norm_first)]


def override_obstacle(layer: nn.Module) -> str | None:
    return None if definer(layer, "_ff_block") in (ENCODER_LAYER, DECODER_LAYER) else "`_ff_block` is overridden"


def _feedforward_half(layer: Any, x: Tensor) -> Tensor:
    block = block_of(layer)
    if obstacle := override_obstacle(layer):
        warn_unfused(layer, obstacle)
    elif (out := block.try_fused(layer, x)) is not None:
        return out
    # Not torch's whole forward: its inference fast path reads the weights directly, and would ignore a LoRA.
    norm = getattr(layer, str(block.norm))
    return x + layer._ff_block(norm(x)) if layer.norm_first else norm(x + layer._ff_block(x))

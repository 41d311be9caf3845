"""Gated attention in ordinary torch ops."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fusedops.ops._attention import attention_weights


def gate_attention(
    query: Tensor,
    key: Tensor | None,
    query_weight: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    out_weight: Tensor,
    gate_weight: Tensor | None = None,
    query_bias: Tensor | None = None,
    key_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    out_bias: Tensor | None = None,
    score_masks: Sequence[Tensor] = (),
    score_biases: Sequence[Tensor] = (),
    num_heads: int = 1,
) -> Tensor:
    source = query if key is None else key
    q = F.linear(query, query_weight, query_bias)
    k = F.linear(source, key_weight, key_bias)
    v = F.linear(source, value_weight, value_bias)
    q, k, v = (split_heads(x, num_heads) for x in (q, k, v))
    attended = attend(q / math.sqrt(q.shape[-1]), k, v, (*score_masks, *score_biases)).flatten(-2)
    if gate_weight is not None:
        attended = attended * F.linear(query, gate_weight, gate_bias).sigmoid()
    return F.linear(attended, out_weight, out_bias)


def split_heads(x: Tensor, num_heads: int) -> Tensor:
    """[..., R, H * C] as [..., H, R, C]."""
    return x.unflatten(-1, (num_heads, x.shape[-1] // num_heads)).transpose(-2, -3)


def attend(q: Tensor, k: Tensor, v: Tensor, biases: Sequence[Tensor]) -> Tensor:
    """From q [..., H, R, C], already scaled, and k and v [..., H, K, C], to [..., R, H, C]."""
    return (attention_weights(q, k, biases).to(v.dtype) @ v).transpose(-2, -3)

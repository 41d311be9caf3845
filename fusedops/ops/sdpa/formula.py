"""Scaled dot-product attention in ordinary torch ops."""

import torch
from torch import Tensor

from fusedops.ops._attention import attention_weights
from fusedops.ops._dropout import dropout, upscale


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    seed: Tensor | None = None,
    scale: float = 1.0,
    dropout_rate: float = 0.0,
    causal: bool = False,
    length_first: bool = False,
) -> Tensor:
    q, k, v = (x.transpose(-2, -3) if length_first else x for x in (query, key, value))
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    biases = [] if mask is None else [mask]
    if causal:
        biases.append(torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril())
    weights = dropout(attention_weights(q * scale, k, biases), dropout_rate, upscale(dropout_rate), seed)
    out = weights.to(v.dtype) @ v
    return (out.transpose(-2, -3) if length_first else out).contiguous()

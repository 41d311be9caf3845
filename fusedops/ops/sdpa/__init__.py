"""Scaled dot-product attention, as `torch.nn.functional` has it."""

import math
from typing import Any

import torch
from torch import Tensor

from fusedops.ops import _masks
from fusedops.ops._attention import MAX_BATCH_AXES, broadcasts
from fusedops.ops._builtin import builtin
from fusedops.ops._inference_tensors import savable
from fusedops.ops._plain_tensors import is_plain, is_plain_on_cpu
from fusedops.ops.sdpa import formula
from fusedops.policy.limits import is_small_attention

_ops = builtin("sdpa")
_ops.sdpa.set_formula(formula.sdpa)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`dropout(softmax(scale * query @ key.mT + attn_mask)) @ value`, without the attention matrix in memory.

    Training keeps the inputs, the result and two numbers for each query, and with dropout one bit for each score. A
    query that sees no key gets zeros and finite gradients, as in torch.

    Keys that are hidden from a whole block of queries, by `is_causal`, False or `-inf`, are not read. So a NaN in such
    a key or value does not reach those queries, where in torch it may. With `is_causal`, no key reaches the result of
    an earlier query.

    These calls fall back to torch's function:

    - a call too small to gain
    - tensors that are not on the CPU, are empty, nested or sparse, or are of a subclass such as DTensor
    - a mask together with `is_causal`, or a mask of one dimension
    - leading dimensions that broadcast between the query, key and value, or more than 8 of them
    - a key and a value with different numbers of heads
    - any invalid call, so that the error is torch's

    Args:
        query: `[..., H, L, E]`, with any strides. The result is `[..., H, L, V]`. It and the gradients are laid out
            like the inputs, so views of one projection need no copy.
        key, value: `[..., G, S, E]` and `[..., G, S, V]`. G is H or 1. Shared heads are not repeated in memory.
        attn_mask: broadcasts to `[..., H, L, S]`, and is never expanded. In a boolean mask, True keeps a key. A
            floating-point one is added, and can get a gradient. Autocast casts it, as in torch, so float32's lowest
            number becomes `-inf`.
        dropout_p: the rate at which attention weights are dropped.
        is_causal: query i sees keys 0 to i.
        scale: by default `1 / sqrt(E)`.
        enable_gqa: lets G be any divisor of H.
    """
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    if not is_small_attention(query, key, value, dropout_p):
        out: Tensor = on_kernel(*arguments, scale=scale, enable_gqa=enable_gqa)
        if out is not NotImplemented:
            return out
    return torch.nn.functional.scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)


def on_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """NotImplemented for a call that the kernel does not take."""
    if not (
        _takes_options(attn_mask, dropout_p, is_causal, scale, enable_gqa)
        and _takes_tensors(query, key, value, enable_gqa)
        and (attn_mask is None or _takes_mask(attn_mask, query, key))
        and not (dropout_p > 0 and _masks.is_left_to_torch(query))
    ):
        return NotImplemented
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    seed = _masks.draw(query, (math.prod(query.shape[:-1]) * key.shape[-2], dropout_p)) if dropout_p > 0 else None
    if attn_mask is not None and attn_mask.dtype != _dtype_in_use(attn_mask):
        # The op's autocast leaves a mask alone. torch's rounds it, which turns float32's lowest number into -inf.
        attn_mask = attn_mask.to(_dtype_in_use(attn_mask))
    q, k, v, mask = savable((query, key, value, attn_mask))
    out: Tensor
    if q.dim() == 2:
        out = _ops.sdpa(q[None], k[None], v[None], mask, seed, scale, dropout_p, is_causal)[0]
    elif q.stride(-3) < q.stride(-2) and q.shape[-3] > 1 and q.shape[-2] > 1:
        # The heads are views of one projection. Laid out like it, the result and the gradients need no copy.
        q, k, v = q.transpose(-2, -3), k.transpose(-2, -3), v.transpose(-2, -3)
        out = _ops.sdpa(q, k, v, mask, seed, scale, dropout_p, is_causal, True).transpose(-2, -3)
    else:
        out = _ops.sdpa(q, k, v, mask, seed, scale, dropout_p, is_causal)
    return out


def _dtype_in_use(tensor: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled("cpu") and tensor.is_floating_point() and tensor.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if is_cast else tensor.dtype


# What these turn down includes every mistake, for which torch then raises its own error.


def _takes_options(mask: Tensor | None, rate: float, is_causal: bool, scale: float | None, enable_gqa: bool) -> bool:
    return (
        isinstance(rate, (float, int))
        and 0 <= rate <= 1
        and (scale is None or isinstance(scale, (float, int)))
        and isinstance(is_causal, bool)
        and isinstance(enable_gqa, bool)
        and (mask is None or not is_causal)
    )


def _takes_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    if not (is_plain_on_cpu(query) and is_plain_on_cpu(key) and is_plain_on_cpu(value)):
        return False
    if not (
        query.dtype == key.dtype == value.dtype or _dtype_in_use(query) == _dtype_in_use(key) == _dtype_in_use(value)
    ):
        return False
    q, k, v = query.shape, key.shape, value.shape
    if not 2 <= len(q) == len(k) == len(v) <= MAX_BATCH_AXES + 3 or query.numel() == 0 or value.numel() == 0:
        return False
    if q[-1] != k[-1] or k[:-1] != v[:-1] or q[:-3] != k[:-3]:
        return False
    if len(q) == 2:
        return not enable_gqa
    return q[-3] % k[-3] == 0 if enable_gqa else k[-3] == q[-3] or k[-3] == 1


def _takes_mask(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    return (
        is_plain(mask)
        and mask.is_cpu
        and _dtype_in_use(mask) in (torch.bool, torch.float32, _dtype_in_use(query))
        and mask.dim() >= 2
        and broadcasts(mask.shape, (*query.shape[:-1], key.shape[-2]))
    )

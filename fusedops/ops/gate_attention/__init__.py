"""Gated multi-head attention with additive biases, as in AlphaFold's Evoformer.

Sizes: R queries, K keys, Q query width, E key width, H heads, C head width, O output width.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.ops._attention import broadcasts
from fusedops.ops._builtin import builtin
from fusedops.ops._inference_tensors import savable
from fusedops.ops.gate_attention import formula


def _infer(
    query: Tensor,
    key: Tensor | None,
    query_weight: Tensor,
    out_weight: Tensor,
    gate_weight: Tensor | None,
    num_heads: int,
    **rest: Any,
) -> tuple[Tensor | None, ...]:
    """The op's outputs. Their declared shapes cannot say that the keys are the queries where `key` is absent."""

    def project(x: Tensor, weight: Tensor) -> Tensor:
        return x.new_empty((*x.shape[:-1], weight.shape[0]))

    source = query if key is None else key
    q, k, v, attended = (project(x, query_weight) for x in (query, source, source, query))
    gate = None if gate_weight is None else project(query, gate_weight)
    softmax_shape = (*query.shape[:-2], num_heads, query.shape[-2], 2)
    softmax = query.new_empty(softmax_shape, dtype=torch.promote_types(query.dtype, torch.float32))
    return project(query, out_weight), q, k, v, gate, attended, softmax


_PARAMETERS = [f"{layer}_weight" for layer in ("query", "key", "value", "out", "gate")]
_PARAMETERS += [f"{layer}_bias" for layer in ("query", "key", "value", "gate", "out")]

_ops = builtin("gate_attention")
_ops.gate_attention.set_infer(_infer)
_ops.gate_attention.set_formula(formula.gate_attention)


def gate_attention(
    query: Tensor,
    key: Tensor | None,
    *,
    score_biases: Sequence[Tensor] = (),
    num_heads: int,
    **parameters: Tensor | None,
) -> Tensor:
    """The operator on weights in `nn.Linear`'s layout, which `parameters` names as the formula does."""
    given = (query, None if key is query else key, *map(parameters.get, _PARAMETERS))
    tensors = savable((*given, *score_biases))
    # Either list can have gradients, but only as a whole: kept apart, a padding mask costs none.
    masks: list[Tensor] = []
    biases: list[Tensor] = []
    for bias in tensors[len(given) :]:
        (biases if bias.requires_grad else masks).append(bias)
    out: Tensor = _ops.gate_attention(*tensors[: len(given)], masks, biases, num_heads)
    return out


def fused_gate_attention(
    query: Tensor,
    key: Tensor | None = None,
    query_weight: Tensor | None = None,
    key_weight: Tensor | None = None,
    value_weight: Tensor | None = None,
    qkv_weight: Tensor | None = None,
    gate_linear_weight: Tensor | None = None,
    gate_linear_bias: Tensor | None = None,
    out_linear_weight: Tensor | None = None,
    out_linear_bias: Tensor | None = None,
    nonbatched_bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    has_gating: bool = True,
    merge_qkv: bool = True,
    use_flash_attn: bool = False,
) -> Tensor:
    """AlphaFold's gated attention with its five projections, with the arguments and defaults of Paddle's function.

    With R queries, K keys, and H heads of width C:

        q, k, v  = projections of query, key and key, without biases           # [..., R or K, H, C]
        s[h,i,j] = q[i,h] . k[j,h] / sqrt(C) + attn_mask + nonbatched_bias     # [..., H, R, K]
        o[i,h]   = sum over j of softmax(s[h,i])[j] * v[j,h]
        o        = o * sigmoid(query @ gate_linear_weight + gate_linear_bias)  # if has_gating
        out      = o @ out_linear_weight + out_linear_bias                     # [..., R, Q]

    The dtype is float64, float32, bfloat16 or float16, and a mask or bias may have its own. Every floating-point
    tensor can get a gradient, a mask included. There may be up to 8 leading dimensions, not counting those of size 1.

    The attention matrix is never in memory. Training keeps `q`, `k`, `v`, the gate, `o`, and two numbers for each query
    and head. Inference holds the projections of one chunk of the leading dimensions at a time. So apart from the bias
    and its gradient, memory is linear in R.

    A query whose keys are all `-inf` or False gets zero attention and finite gradients, as in torch's
    `scaled_dot_product_attention`, where Paddle gives NaN. A query whose keys are all hidden by a finite `-1e9` gets
    what unfused torch gives in the same dtype, gradients included.

    Args:
        query: `[..., R, Q]`. The result has the same shape.
        key: `[..., K, E]`, the source of keys and values, with `query`'s leading sizes. None means `query`, which
            `merge_qkv` requires.
        query_weight: `[Q, H, C]`, unless `merge_qkv`.
        key_weight, value_weight: `[E, H, C]`, unless `merge_qkv`.
        qkv_weight: `[3, H, C, Q]`, if `merge_qkv`.
        gate_linear_weight: `[Q, H, C]`, if `has_gating`.
        gate_linear_bias: `[H, C]`, optional.
        out_linear_weight: `[H, C, Q]`, required.
        out_linear_bias: `[Q]`, optional.
        nonbatched_bias: broadcasts to `[..., H, R, K]`, and is never expanded. Paddle's is `[B, 1, H, R, K]`.
        attn_mask: broadcasts likewise. Paddle's is `[B, M, 1, 1, K]`. A floating-point mask is added. In a boolean one,
            True keeps a key.
        has_gating: whether to apply the gate.
        merge_qkv: whether the projections are `qkv_weight` or the three separate weights.
        use_flash_attn: has no effect, since the kernels are always tiled.
    """
    query = _checked("query", query, query, "...", R=None, Q=None)
    *leading, queries, width = query.shape
    if merge_qkv:
        if key is not None and key is not query:
            raise ValueError("fused_gate_attention: key must be None or query when merge_qkv=True, got another tensor")
        merged = _checked("qkv_weight", qkv_weight, query, qkv=3, H=None, C=None, Q=width)
        heads, head_width = merged.shape[1:3]
        keys = queries
        q_weight, k_weight, v_weight = merged.flatten(1, 2).unbind()
    else:
        source = query if key is None else _checked("key", key, query, "...", K=None, E=None)
        *key_leading, keys, key_width = source.shape
        if key_leading != leading:
            raise ValueError(f"fused_gate_attention: key must have query's leading sizes {leading}, got {key_leading}")
        query_weight = _checked("query_weight", query_weight, query, Q=width, H=None, C=None)
        heads, head_width = query_weight.shape[1:]
        q_weight = query_weight.flatten(1).t()
        k_weight = _checked("key_weight", key_weight, query, E=key_width, H=heads, C=head_width).flatten(1).t()
        v_weight = _checked("value_weight", value_weight, query, E=key_width, H=heads, C=head_width).flatten(1).t()

    gate_weight = gate_bias = None
    if has_gating:
        gate_weight = (
            _checked("gate_linear_weight", gate_linear_weight, query, Q=width, H=heads, C=head_width).flatten(1).t()
        )
        if gate_linear_bias is not None:
            gate_bias = _checked("gate_linear_bias", gate_linear_bias, query, H=heads, C=head_width).flatten()
    out_weight = (
        _checked("out_linear_weight", out_linear_weight, query, H=heads, C=head_width, Q=width).flatten(0, 1).t()
    )
    if out_linear_bias is not None:
        _checked("out_linear_bias", out_linear_bias, query, Q=width)
    scores = (*leading, heads, queries, keys)
    biases = {"attn_mask": attn_mask, "nonbatched_bias": nonbatched_bias}
    return gate_attention(
        query,
        key,
        query_weight=q_weight,
        key_weight=k_weight,
        value_weight=v_weight,
        out_weight=out_weight,
        gate_weight=gate_weight,
        gate_bias=gate_bias,
        out_bias=out_linear_bias,
        score_biases=[_checked_bias(name, bias, query, scores) for name, bias in biases.items() if bias is not None],
        num_heads=heads or 1,
    )


# The op checks its arguments too, but knows them only by other names and after they were reshaped.


def _tensor_beside(name: str, tensor: Tensor | None, query: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"fused_gate_attention: {name} must be a tensor, got {type(tensor).__name__}")
    if tensor.device != query.device:
        raise ValueError(f"fused_gate_attention: {name} must be on query's device {query.device}, got {tensor.device}")
    return tensor


def _checked(name: str, given: Tensor | None, query: Tensor, *ellipsis: str, **sizes: int | None) -> Tensor:
    """Returns `given`, whose last axes must have `sizes`, where not None. Only an ellipsis allows more axes."""
    tensor = _tensor_beside(name, given, query)
    shape = list(tensor.shape)
    extra = len(shape) - len(sizes)
    fits = extra >= 0 if ellipsis else extra == 0
    for size, wanted in zip(shape[extra:], sizes.values(), strict=False):
        fits = fits and (wanted is None or size == wanted)
    if not fits:
        axes = [*ellipsis, *(axis if size is None else f"{axis}={size}" for axis, size in sizes.items())]
        raise ValueError(f"fused_gate_attention: {name} must have shape [{', '.join(axes)}], got {shape}")
    if not tensor.is_floating_point():
        raise TypeError(f"fused_gate_attention: {name} must be floating-point, got {tensor.dtype}")
    if tensor.dtype != query.dtype and not torch.is_autocast_enabled(query.device.type):
        raise TypeError(f"fused_gate_attention: {name} must have query's dtype {query.dtype}, got {tensor.dtype}")
    return tensor


def _checked_bias(name: str, given: Tensor, query: Tensor, scores: tuple[int, ...]) -> Tensor:
    bias = _tensor_beside(name, given, query)
    if not (bias.is_floating_point() or bias.dtype == torch.bool):
        raise TypeError(f"fused_gate_attention: {name} must be floating-point or bool, got {bias.dtype}")
    if not broadcasts(bias.shape, scores):
        raise ValueError(
            f"fused_gate_attention: {name} must broadcast to the scores' shape {list(scores)}, got {list(bias.shape)}"
        )
    return bias

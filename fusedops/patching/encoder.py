"""In inference, torch runs a `TransformerEncoderLayer` as one operator, unless a function mode is active.

That path has results of its own, such as zeros for padding. So the function mode steps aside, torch chooses its path,
and a dispatch mode answers the operator. `MultiheadAttention` has such an operator too, which a frozen weight answers.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from fusedops._torch import (
    ATTENTION_FAST_PATH,
    ENCODER_FAST_PATH,
    TorchDispatchMode,
    native_function,
    nested_like,
    rows_of,
)
from fusedops.nn._feedforward_call import FeedForwardCall, Norm
from fusedops.ops._plain_tensors import is_plain_on_cpu
from fusedops.ops.packed.layers import is_inference
from fusedops.ops.packed.weight import SHORT_WAYS, FrozenWeight
from fusedops.patching import calls
from fusedops.policy import limits, outcomes
from fusedops.policy.devices import device_obstacle
from fusedops.policy.guards import is_autocast, is_frozen
from fusedops.policy.tools import tool_obstacle, wants_stock_code

_PADDING_MASK = 1  # the type of a mask that is [batch, length]
_torch_attention, _torch_layer_norm = native_function("scaled_dot_product_attention"), native_function("layer_norm")


def may_take_fast_path(module: Any, args: Any, kwargs: Any) -> bool:
    """For torch's encoder, its layer, or `MultiheadAttention`. In doubt, the answer is True."""
    first = module.layers[0] if isinstance(module, nn.TransformerEncoder) and len(module.layers) else module
    attention = first if isinstance(first, nn.MultiheadAttention) else getattr(first, "self_attn", None)
    if first.training or not getattr(attention, "batch_first", False):
        return False
    if attention is module and (_has_float_mask(kwargs) or (len(args) > 1 and args[0] is not args[1])):
        return False
    weight = getattr(attention, "_parameters", {}).get("in_proj_weight")
    return not (torch.is_grad_enabled() and weight is not None and weight.requires_grad)


def _has_float_mask(kwargs: Any) -> bool:
    masks = kwargs.get("attn_mask"), kwargs.get("key_padding_mask")
    return any(isinstance(mask, Tensor) and mask.is_floating_point() for mask in masks)


def is_frozen_attention(module: Any) -> bool:
    return isinstance(module, nn.MultiheadAttention) and is_frozen(module._parameters.get("in_proj_weight"))


def mode_for(module: nn.Module, args: Any, kwargs: Any) -> Any:
    x = args[0] if args else kwargs.get("src")
    if not isinstance(module, nn.TransformerEncoderLayer) or type(x) is not Tensor or not x.is_cpu:
        return contextlib.nullcontext()
    if torch.compiler.is_compiling() or wants_stock_code(patched=True) or tool_obstacle() or is_autocast(x):
        return contextlib.nullcontext()
    if limits.is_small_inference(x, "encoder layer") and not is_frozen_attention(module.self_attn):
        outcomes.note_block(module, limits.TOO_SMALL)
        return contextlib.nullcontext()
    return _FastPath(module)


class _FastPath(TorchDispatchMode):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would take seconds to import Dynamo

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is ENCODER_FAST_PATH and all(kind is FrozenWeight for kind in types) and not kwargs:
            x, weights = args[0], [each for each in args[1:18] if isinstance(each, Tensor)]
            fit = all((is_plain_on_cpu(each) or is_frozen(each)) and each.dtype == x.dtype for each in weights)
            if fit and x.size(-1) == args[1] and _mask_fits(x, args[2], *args[18:19]):
                obstacle = device_obstacle("packed" if types else "feedforward", x, x.dtype, patched=True, load=True)
                outcomes.note_block(self.module, obstacle)
                if obstacle:
                    outcomes.warn_once(self.module, obstacle)
                if not obstacle and x.numel():
                    return _layer(self.module, *args)
        return op(*args, **(kwargs or {}))


def _layer(module: nn.Module, x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """Takes the arguments of torch's operator."""
    attention, (is_gelu, norm_first, epsilon), norm1, norm2 = rest[:4], rest[4:7], rest[7:9], rest[9:11]
    (weight1, bias1, weight2, bias2), masks = rest[11:15], (*rest[15:], None, None)[:2]

    def normalised(x: Tensor) -> Tensor:
        return _torch_layer_norm(x, (width,), *norm1, epsilon)

    x = _self_attention(module, normalised(x) if norm_first else x, heads, attention, *masks).add_(x)
    x = (x if norm_first else normalised(x)).contiguous()
    activation, norm = "gelu" if is_gelu else "relu", Norm(norm2[0], norm2[1], epsilon, norm_first)
    call = FeedForwardCall((weight1, bias1, True), None, (weight2, bias2, True), activation, (0.0, 0.0), norm, True)
    out = call.run_frozen(rows_of(x)) if is_frozen(weight1) else None
    out = call.run(rows_of(x)) if out is None else out
    return nested_like(x, out) if x.is_nested else out


def _frozen_attention(
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Any = None,
    needs_weights: bool = True,
    averages: bool = True,
    mask_type: Any = None,
) -> tuple[Tensor, Tensor | None] | None:
    """Takes the arguments of torch's operator, which would unpack the weights. None leaves the call to that."""
    weights = in_weight, in_bias, out_weight, out_bias
    if not (x is key is value and is_frozen(in_weight) and is_inference(x, *weights) and x.numel()):
        return None
    if not _mask_fits(x, heads, mask):
        return None
    if not needs_weights:
        return _self_attention(None, x, heads, weights, mask, mask_type), None
    if x.is_nested:
        return None
    q, k, v = calls.linear_or_torchs(None, x, in_weight, in_bias).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    scores = (q * q.size(-1) ** -0.5) @ k.mT
    scores = (scores if mask is None else scores.masked_fill_(~_seen(mask, mask_type), -torch.inf)).softmax(-1)
    out = calls.linear_or_torchs(None, (scores @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return out, scores.mean(1) if averages else scores


SHORT_WAYS[ATTENTION_FAST_PATH] = _frozen_attention


def _self_attention(module: nn.Module | None, x: Tensor, heads: int, weights: Any, mask: Any, mask_type: Any) -> Any:
    width = x.size(-1)
    gains = not x.is_nested and mask is None and limits.product_gains(x, width, is_layer=True)
    if not (gains or is_frozen(weights[0])):
        return ATTENTION_FAST_PATH(x, x, x, width, heads, *weights, mask, False, True, mask_type)[0]
    projected = calls.linear_or_torchs(module, rows_of(x), *weights[:2]).unflatten(-1, (3, heads, -1))
    if not x.is_nested:
        return calls.linear_or_torchs(module, _attend(module, projected, mask, mask_type), *weights[2:])
    sequences = projected.split([len(each) for each in x.unbind()])
    attended = torch.cat([_attend(module, each[None], None, None)[0] for each in sequences])
    return nested_like(x, calls.linear_or_torchs(module, attended, *weights[2:]))


def _mask_fits(x: Tensor, heads: int, mask: Any = None) -> bool:
    """If not, torch's operator raises its error. Our attention would broadcast the mask."""
    return mask is None or (not x.is_nested and mask.shape in (x.shape[:2], (len(x), heads, x.shape[1], x.shape[1])))


def _seen(mask: Tensor, mask_type: Any) -> Tensor:
    """torch's operator hides a key wherever its mask is not zero."""
    return (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0


def _attend(module: nn.Module | None, projected: Tensor, mask: Any, mask_type: Any) -> Any:
    """`projected` is [batch, length, 3, heads, head width]."""
    seen = None if mask is None else _seen(mask, mask_type)
    out = calls.answer(module, _torch_attention, _torch_attention, (*projected.permute(2, 0, 3, 1, 4), seen), {})
    if seen is not None:  # it gives NaN to a query that sees no key
        out.masked_fill_(~seen.any(-1, keepdim=True), torch.nan)
    return out.transpose(1, 2).flatten(2)

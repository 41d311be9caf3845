"""In inference, torch runs a `TransformerEncoderLayer` as one operator, unless a function mode is active.

That path has results of its own, such as zeros for padding. So the function mode steps aside, torch chooses its path,
and a dispatch mode answers the operator.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from fusedops._torch import (
    ENCODER_FAST_PATH,
    TorchDispatchMode,
    native_function,
    native_multi_head_attention,
    nested_like,
)
from fusedops.nn._feedforward_call import FeedForwardCall, Norm
from fusedops.ops._plain_tensors import is_plain_on_cpu
from fusedops.ops.packed.weight import FrozenWeight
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
    if attention is module and len(args) > 1 and args[0] is not args[1]:
        return False
    if is_frozen_attention(module) and args and not getattr(args[0], "is_nested", False):
        return False
    weight = getattr(attention, "_parameters", {}).get("in_proj_weight")
    return not (torch.is_grad_enabled() and weight is not None and weight.requires_grad)


def is_frozen_attention(module: Any) -> bool:
    """A function mode keeps it from its fast path, whose operator would unpack its weights."""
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
            if fit and x.size(-1) == args[1]:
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
    out = call.run_frozen(_rows(x)) if is_frozen(weight1) else None
    out = call.run(_rows(x)) if out is None else out
    return nested_like(x, out) if x.is_nested else out


def _rows(x: Tensor) -> Tensor:
    return x.contiguous().values()[: x.numel()].view(-1, x.size(-1)) if x.is_nested else x


def _self_attention(module: nn.Module, x: Tensor, heads: int, weights: Any, mask: Any, mask_type: Any) -> Any:
    width = x.size(-1)
    gains = not x.is_nested and mask is None and limits.product_gains(x, width, is_layer=True)
    if not (gains or is_frozen(weights[0])):
        return native_multi_head_attention(x, x, x, width, heads, *weights, mask, False, True, mask_type)[0]
    projected = calls.linear_or_torchs(module, _rows(x), *weights[:2]).unflatten(-1, (3, heads, -1))
    if not x.is_nested:
        return calls.linear_or_torchs(module, _attend(module, projected, mask, mask_type), *weights[2:])
    sequences = projected.split([len(each) for each in x.unbind()])
    attended = torch.cat([_attend(module, each[None], None, None)[0] for each in sequences])
    return nested_like(x, calls.linear_or_torchs(module, attended, *weights[2:]))


def _attend(module: nn.Module, projected: Tensor, mask: Any, mask_type: Any) -> Any:
    """From [batch, length, 3, heads, head width]. torch's operator hides a key wherever its mask is not zero."""
    seen = None if mask is None else (mask[:, None, None] if mask_type == _PADDING_MASK else mask) == 0
    out = calls.answer(module, _torch_attention, _torch_attention, (*projected.permute(2, 0, 3, 1, 4), seen), {})
    if seen is not None:  # it gives NaN to a query that sees no key
        out.masked_fill_(~seen.any(-1, keepdim=True), torch.nan)
    return out.transpose(1, 2).flatten(2)

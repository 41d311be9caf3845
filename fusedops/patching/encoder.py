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
from fusedops.patching import calls
from fusedops.policy import limits, outcomes
from fusedops.policy.devices import device_obstacle
from fusedops.policy.guards import is_autocast
from fusedops.policy.tools import tool_obstacle, wants_stock_code

_torch_attention, _torch_layer_norm = native_function("scaled_dot_product_attention"), native_function("layer_norm")


def may_take_fast_path(module: Any, args: Any, kwargs: Any) -> bool:
    """For torch's encoder, its layer, or `MultiheadAttention`. In doubt, the answer is True."""
    first = module.layers[0] if isinstance(module, nn.TransformerEncoder) and len(module.layers) else module
    attention = first if isinstance(first, nn.MultiheadAttention) else getattr(first, "self_attn", None)
    if first.training or not getattr(attention, "batch_first", False):
        return False
    if attention is module and len(args) > 1 and args[0] is not args[1]:
        return False
    weight = getattr(attention, "_parameters", {}).get("in_proj_weight")
    return not (torch.is_grad_enabled() and weight is not None and weight.requires_grad)


def mode_for(module: nn.Module, args: Any, kwargs: Any) -> Any:
    x = args[0] if args else kwargs.get("src")
    if not isinstance(module, nn.TransformerEncoderLayer) or type(x) is not Tensor or not x.is_cpu:
        return contextlib.nullcontext()
    if torch.compiler.is_compiling() or wants_stock_code(patched=True) or tool_obstacle() or is_autocast(x):
        return contextlib.nullcontext()
    if limits.is_small_inference(x, "encoder layer"):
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
        if op is ENCODER_FAST_PATH and not types and not kwargs:
            x, weights = args[0], [each for each in args[1:18] if isinstance(each, Tensor)]
            if all(is_plain_on_cpu(each) and each.dtype == x.dtype for each in weights) and x.size(-1) == args[1]:
                obstacle = device_obstacle("feedforward", x, x.dtype, patched=True, load=True)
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
    call = FeedForwardCall((weight1.t(), bias1), None, (weight2.t(), bias2), activation, (0.0, 0.0), norm, True)
    return nested_like(x, call.run(x.values()[: x.numel()].view(-1, width))) if x.is_nested else call.run(x)


def _self_attention(module: nn.Module, x: Tensor, heads: int, weights: Any, mask: Any, mask_type: Any) -> Any:
    width = x.size(-1)
    if x.is_nested or mask is not None or not limits.product_gains(x, width, is_layer=True):
        return native_multi_head_attention(x, x, x, width, heads, *weights, mask, False, True, mask_type)[0]
    projected = calls.linear_or_torchs(module, x, *weights[:2]).unflatten(-1, (3, heads, -1))
    attended = calls.answer(module, _torch_attention, _torch_attention, projected.permute(2, 0, 3, 1, 4).unbind(), {})
    return calls.linear_or_torchs(module, attended.transpose(1, 2).flatten(2), *weights[2:])

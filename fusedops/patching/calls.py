"""What a patched method calls in place of torch's functions. Each chooses between ours and torch's at every call."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops._torch import transforms_active
from fusedops.nn import _device_rules, _size_rules, functional
from fusedops.nn._bypass import LINEAR_LAYERS, call_obstacle, child_obstacle, global_hook_obstacle, is_autocast
from fusedops.nn._device_rules import device_obstacle
from fusedops.nn._size_rules import TOO_SMALL
from fusedops.nn._tools import tool_obstacle, wants_stock_code
from fusedops.nn._unfused_calls import watchers
from fusedops.ops import linear as _linear
from fusedops.patching.logits import DeferredLogits
from fusedops.policy.limits import is_small_attention, is_small_dropout, is_small_loss

ATTENTION, DROPOUT, LINEAR, LOSS, NORM = "attention", "dropout", "linear", "cross-entropy", "RMS norm"
_OPERATORS = {ATTENTION: "sdpa", DROPOUT: "dropout", LINEAR: "linear", LOSS: "cross_entropy", NORM: "rms_norm"}

_torch_attention, _torch_dropout = F.scaled_dot_product_attention, F.dropout
_torch_cross_entropy, _torch_rms_norm, _torch_linear = F.cross_entropy, F.rms_norm, F.linear
_PLAIN = (Tensor, nn.Parameter)


def attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0.0, *args: Any, **kwargs: Any
) -> Any:
    is_small = is_small_attention(query, key, value, dropout_p)
    obstacle = TOO_SMALL if is_small else _tensor_obstacle(query) or _tensor_obstacle(key)
    ours = functional.scaled_dot_product_attention
    return _run(ATTENTION, obstacle, ours, _torch_attention, (query, key, value, attn_mask, dropout_p, *args), kwargs)


def dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    is_off = type(p) is float and (p == 0 or (training is False and 0 < p <= 1))
    if is_off and type(input) is Tensor and not torch._C._is_tracing():
        return input
    obstacle = TOO_SMALL if is_small_dropout(input) else _tensor_obstacle(input)
    return _run(DROPOUT, obstacle, functional.dropout, _torch_dropout, (input, p, training, inplace), {})


def cross_entropy(input: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(input, DeferredLogits):
        if (loss := input.fused_loss(*args, **kwargs)) is not None:
            return loss
        input = input.computed("the loss has options that the fused one lacks")
    obstacle = TOO_SMALL if is_small_loss(input) else _tensor_obstacle(input)
    return _run(LOSS, obstacle, functional.cross_entropy, _torch_cross_entropy, (input, *args), kwargs)


def rms_norm(input: Any, *args: Any, **kwargs: Any) -> Any:
    obstacle = _tensor_obstacle(input) or (TOO_SMALL if input.numel() < _size_rules.LEAST_NORMALISED else None)
    return _run(NORM, obstacle, functional.rms_norm, _torch_rms_norm, (input, *args), kwargs)


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if _linear_gains(input, weight, bias):
        return _run(LINEAR, None, _linear.linear, _torch_linear, (input, weight, bias), {})
    return _torch_linear(input, weight, bias)


def linear_layer(module: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`module.name(*args, **kwargs)`, for a child that was a linear layer when the module was patched."""
    layer = module._modules.get(name)
    if layer is None or name in module.__dict__:
        return getattr(module, name)(*args, **kwargs)
    parameters: Any = layer._parameters
    if len(args) == 1 and not kwargs and "bias" in parameters:
        weight, bias = parameters.get("weight"), parameters["bias"]
        is_transposed = not isinstance(layer, nn.Linear)
        if _linear_gains(args[0], weight, bias, is_transposed) and not (
            child_obstacle(name, layer, LINEAR_LAYERS) or global_hook_obstacle()
        ):
            tensors = args[0], weight.t() if is_transposed else weight, bias
            return _run(LINEAR, None, _linear.linear, _torch_linear, tensors, {})
    return layer(*args, **kwargs)


def _linear_gains(x: Any, weight: Any, bias: Any, is_transposed: bool = False) -> bool:
    """Most calls on most machines do not, so the cheapest tests come first, and no reason is kept."""
    if not (_device_rules.blas_is_slow() and type(x) is Tensor and type(weight) in _PLAIN and x.is_cpu):
        return False
    if weight.dim() != 2 or wants_stock_code(patched=True):
        return False
    outputs, inputs = weight.shape[::-1] if is_transposed else weight.shape
    if _size_rules.is_small_linear(x.numel(), inputs, outputs) or x.is_nested or x.shape[-1:] != (inputs,):
        return False
    if not (_device_rules.blas_wastes_lanes() or _size_rules.is_lopsided_linear(x.numel(), inputs, outputs)):
        return False
    if bias is not None and not (type(bias) in _PLAIN and bias.shape == (outputs,) and _is_dense_float(bias)):
        return False
    # vmap would make one call for each sample's weight, where torch makes one for all.
    is_usual = not (is_autocast(x) or transforms_active() or tool_obstacle())
    return is_usual and _is_dense_float(x) and _is_dense_float(weight)


def _is_dense_float(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and tensor.is_cpu and tensor.layout is torch.strided


# By the identity of torch's function, since a global can be anything, and need not be hashable.
REPLACEMENTS: dict[int, tuple[str, Callable[..., Any]]] = {
    id(_torch_attention): (ATTENTION, attention),
    id(_torch_dropout): (DROPOUT, dropout),
    id(_torch_linear): (LINEAR, linear),
    id(_torch_cross_entropy): (LOSS, cross_entropy),
    id(_torch_rms_norm): (NORM, rms_norm),
}


def device_keeps_torchs(kind: str, x: Tensor, load: bool) -> str | None:
    if kind in (ATTENTION, DROPOUT, LINEAR) and not (x.is_cpu or (x.is_meta and not load)):
        return f"torch's own is used on {x.device.type}"
    if kind == LINEAR and not (x.dtype is torch.float32 and _device_rules.blas_is_slow()):
        return "torch's own is as fast"
    return device_obstacle(_OPERATORS[kind], x, x.dtype, patched=True, load=load)


def _tensor_obstacle(x: Any) -> str | None:
    if wants_stock_code(patched=True):
        return "it is being traced"
    return call_obstacle(x) or ("its input is nested" if x.is_nested else None)


def _run(
    kind: str, obstacle: str | None, ours: Callable[..., Any], torchs: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    obstacle = obstacle or device_keeps_torchs(kind, args[0], load=True)
    function = torchs if obstacle else ours
    if not watchers:
        return function(*args, **kwargs)
    with watchers[-1].call(kind, obstacle):
        return function(*args, **kwargs)

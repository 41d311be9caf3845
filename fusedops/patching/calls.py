"""What a patched method calls in place of torch's functions. Each chooses between ours and torch's at every call."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.nn import _size_rules, functional
from fusedops.nn._bypass import call_obstacle
from fusedops.nn._device_rules import device_obstacle
from fusedops.nn._size_rules import TOO_SMALL
from fusedops.nn._tools import wants_stock_code
from fusedops.nn._unfused_calls import watchers
from fusedops.patching.logits import DeferredLogits

ATTENTION, DROPOUT, LOSS, NORM = "attention", "dropout", "cross-entropy", "RMS norm"
_OPERATORS = {ATTENTION: "sdpa", DROPOUT: "dropout", LOSS: "cross_entropy", NORM: "rms_norm"}

_torch_attention, _torch_dropout = F.scaled_dot_product_attention, F.dropout
_torch_cross_entropy, _torch_rms_norm = F.cross_entropy, F.rms_norm


def attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: Any = 0.0, *args: Any, **kwargs: Any
) -> Any:
    obstacle = _tensor_obstacle(query) or _tensor_obstacle(key)
    if not obstacle and not dropout_p and key.dim() > 1 and query.numel() * key.shape[-2] < _size_rules.LEAST_ATTENTION:
        obstacle = TOO_SMALL
    ours = functional.scaled_dot_product_attention
    return _run(ATTENTION, obstacle, ours, _torch_attention, (query, key, value, attn_mask, dropout_p, *args), kwargs)


def dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    is_off = type(p) is float and (p == 0 or (training is False and 0 < p <= 1))
    if is_off and type(input) is Tensor and not torch.jit.is_tracing():
        return input
    obstacle = _tensor_obstacle(input) or _size_obstacle(input, _size_rules.LEAST_DROPOUT)
    return _run(DROPOUT, obstacle, functional.dropout, _torch_dropout, (input, p, training, inplace), {})


def cross_entropy(input: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(input, DeferredLogits):
        if (loss := input.fused_loss(*args, **kwargs)) is not None:
            return loss
        input = input.computed("the loss has options that the fused one lacks")
    obstacle = _tensor_obstacle(input) or _size_obstacle(input, _size_rules.LEAST_LOGITS)
    return _run(LOSS, obstacle, functional.cross_entropy, _torch_cross_entropy, (input, *args), kwargs)


def rms_norm(input: Any, *args: Any, **kwargs: Any) -> Any:
    obstacle = _tensor_obstacle(input) or _size_obstacle(input, _size_rules.LEAST_NORMALISED)
    return _run(NORM, obstacle, functional.rms_norm, _torch_rms_norm, (input, *args), kwargs)


# By the identity of torch's function, since a global can be anything, and need not be hashable.
REPLACEMENTS: dict[int, tuple[str, Callable[..., Any]]] = {
    id(_torch_attention): (ATTENTION, attention),
    id(_torch_dropout): (DROPOUT, dropout),
    id(_torch_cross_entropy): (LOSS, cross_entropy),
    id(_torch_rms_norm): (NORM, rms_norm),
}


def device_keeps_torchs(kind: str, x: Tensor, load: bool) -> str | None:
    if kind in (ATTENTION, DROPOUT) and not (x.is_cpu or (x.is_meta and not load)):
        return f"torch's own is used on {x.device.type}"
    return device_obstacle(_OPERATORS[kind], x, x.dtype, patched=True, load=load)


def _tensor_obstacle(x: Any) -> str | None:
    if wants_stock_code(patched=True):
        return "it is being traced"
    return call_obstacle(x) or ("its input is nested" if x.is_nested else None)


def _size_obstacle(x: Tensor, least: int) -> str | None:
    return TOO_SMALL if x.numel() < least else None


def _run(
    kind: str, obstacle: str | None, ours: Callable[..., Any], torchs: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    obstacle = obstacle or device_keeps_torchs(kind, args[0], load=True)
    function = torchs if obstacle else ours
    if not watchers:
        return function(*args, **kwargs)
    with watchers[-1].call(kind, obstacle):
        return function(*args, **kwargs)

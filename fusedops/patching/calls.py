"""The torch functions that our mode sends to our kernels, listed in `ANSWERS`.

Each handler takes torch's arguments and returns torch's result. To fall back to torch it returns the reason as a
string, or NotImplemented.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fusedops._torch import TensorBase, attention_backend, native_function, transforms_active
from fusedops.ops import cross_entropy, dropout, linear, rms_norm, sdpa
from fusedops.ops._plain_tensors import is_plain, is_plain_on_cpu
from fusedops.ops.packed import layers as frozen
from fusedops.patching import recurrent
from fusedops.policy import limits, outcomes
from fusedops.policy.devices import device_obstacle
from fusedops.policy.guards import is_frozen
from fusedops.policy.limits import TOO_SMALL

ATTENTION, DROPOUT, LINEAR, LOSS, NORM = "attention", "dropout", "linear", "cross-entropy", "RMS norm"
PRODUCT = "matrix product"
MULTI_HEAD_ATTENTION = "multi_head_attention_forward"

_NO_KERNEL = "there is no kernel for these arguments"
_NOTHING_TO_SAY = ""  # falls back to torch, and leaves the call out of the report
_MATH_BACKEND = 0
torch_linear = native_function("linear")
_MATMULS = native_function("matmul"), TensorBase.matmul, TensorBase.__matmul__


def answer(module: nn.Module | None, key: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The result of `function`, from our kernel if there is one. The report lists the call under `module`."""
    kind, ours = ANSWERS[key]
    out = ours(*args, **kwargs)
    obstacle = out if isinstance(out, str) else _NO_KERNEL if out is NotImplemented else None
    if obstacle is not None:
        out = function(*args, **kwargs)
    if module is not None and obstacle != _NOTHING_TO_SAY:
        outcomes.note_call(module, kind, obstacle)
        if kind is recurrent.KIND and isinstance(module, nn.RNNBase):  # the report counts such a layer as a block
            recurrent.note(module, obstacle)
    return out


def linear_or_torchs(module: nn.Module | None, *args: Any) -> Any:
    return answer(module, torch_linear, torch_linear, args, {})


def _unavailable(operator: str, x: Tensor) -> str | None:
    return device_obstacle(operator, x, x.dtype, patched=True, load=True)


def _attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    rate = args[1] if len(args) > 1 else kwargs.get("dropout_p", 0.0)
    if not is_plain_on_cpu(query):
        return _NOTHING_TO_SAY
    if limits.is_small_attention(query, key, value, rate):
        return TOO_SMALL
    obstacle = _unavailable("sdpa", query) or (_unavailable("dropout", query) if rate else None)
    out = obstacle or sdpa.on_kernel(query, key, value, *args, **kwargs)
    if not isinstance(out, Tensor):
        return out
    # A later view or dropout depends on the strides. Those of torch's fused kernel are the query's. Its unfused code
    # gives a contiguous result, which the caller may change in place, while ours is saved for the backward pass.
    if is_compiling() or transforms_active():
        is_unfused = bool(rate) or query.dim() != 4 or query.shape[-1] != value.shape[-1]
    else:
        is_unfused = attention_backend(query, key, value, *args, **kwargs) == _MATH_BACKEND
    if is_unfused:
        return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()
    if is_compiling() or out.stride() == query.stride():
        return out
    strides = torch.empty_like(query, device="meta").stride()
    order = sorted(range(out.dim()), key=lambda axis: -strides[axis])
    return out.permute(order).contiguous().permute([order.index(axis) for axis in range(out.dim())])


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    if training is not True or not isinstance(p, float) or not 0 < p < 1 or not is_plain_on_cpu(input):
        return _NOTHING_TO_SAY
    if limits.is_small_dropout(input):
        return TOO_SMALL
    return _unavailable("dropout", input) or dropout.on_kernel(input, p, inplace)


def _cross_entropy(input: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_plain(input):
        return _NOTHING_TO_SAY
    if limits.is_small_loss(input):
        return TOO_SMALL
    return _unavailable("cross_entropy", input) or cross_entropy.on_kernel(input, *args, **kwargs)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if not (rms_norm.has_kernel(input, weight, eps) and input.is_contiguous() and input.dim() > 0):
        return NotImplemented
    if not isinstance(normalized_shape, (list, tuple)) or tuple(normalized_shape) != (input.shape[-1],):
        return NotImplemented
    if weight is not None and (weight.shape, weight.dtype) != (input.shape[-1:], input.dtype):
        return NotImplemented
    if obstacle := TOO_SMALL if limits.is_small_norm(input) else _unavailable("rms_norm", input):
        return obstacle
    # Our op saves its input. Where torch's would not, the caller may later change it in place, so save a copy.
    is_saved = torch.is_grad_enabled() and (input.requires_grad or (weight is not None and weight.requires_grad))
    must_copy = is_saved and (input.itemsize == 2 or not input.requires_grad)
    return rms_norm.rms_norm(input.clone() if must_copy else input, normalized_shape, weight, eps)


def layer_gains(layer: nn.Module, x: Tensor) -> bool:
    weight = layer._parameters.get("weight")
    if weight is None or weight.dim() != 2 or x.is_nested or x.dim() == 0:
        return False
    return is_frozen(weight) or limits.product_gains(x, weight.numel() // max(x.shape[-1], 1), is_layer=True)


def _product(ours: Callable[..., Any], left: int, axis: int) -> Callable[..., Any]:
    """A handler for `args[left] @ args[left + 1]`. The second factor's size along `axis` is the result's width."""

    def multiply(*args: Any, **kwargs: Any) -> Any:
        if len(args) < left + 2 or "out" in kwargs:
            return _NOTHING_TO_SAY
        x, matrix = args[left : left + 2]
        if is_frozen(matrix):
            return _NOTHING_TO_SAY if kwargs or (out := _frozen_product(ours, *args)) is None else out
        if not (is_plain_on_cpu(x) and is_plain_on_cpu(matrix)) or x.dim() == 0 or matrix.dim() < 2:
            return _NOTHING_TO_SAY
        # vmap would make one call for each sample's weight, where torch makes one for all.
        if not limits.product_gains(x, matrix.shape[axis], is_layer=axis == 0 or left == 1) or transforms_active():
            return _NOTHING_TO_SAY
        return _unavailable("linear", x) or _unavailable("matmul", x) or ours(*args, **kwargs)

    return multiply


def _frozen_product(ours: Callable[..., Any], *args: Any) -> Tensor | None:
    """Calls the packed kernel directly. torch's function would reach it too, but more slowly."""
    if ours is linear.linear and len(args) <= 3:
        return frozen.linear(*args)
    is_addmm = ours is linear.addmm and len(args) == 3 and is_plain(args[1]) and args[1].dim() == 2
    return frozen.linear(args[1], args[2], args[0], is_out_by_in=False) if is_addmm else None


# A C++ function is known by its identity, and a Python one of torch.nn.functional by its name.
ANSWERS: dict[Any, tuple[str, Callable[..., Any]]] = {
    native_function("scaled_dot_product_attention"): (ATTENTION, _attention),
    torch_linear: (LINEAR, _product(linear.linear, 0, 0)),
    native_function("addmm"): (LINEAR, _product(linear.addmm, 1, -1)),
    **dict.fromkeys(_MATMULS, (PRODUCT, _product(linear.matmul, 0, -1))),
    **dict.fromkeys((native_function("bmm"), TensorBase.bmm), (PRODUCT, _product(linear.bmm, 0, -1))),
    "dropout": (DROPOUT, _dropout),
    "cross_entropy": (LOSS, _cross_entropy),
    "rms_norm": (NORM, _rms_norm),
    native_function("rms_norm"): (NORM, _rms_norm),
    **{native_function(name): (recurrent.KIND, ours) for name, ours in recurrent.ANSWERS.items()},
}

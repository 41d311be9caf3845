"""torch's `linear`, `addmm`, `matmul` and `bmm` on our GEMM, for CPUs. They fuse nothing, so only `patch` uses them.

Each has torch's signature and result, and returns NotImplemented for a call that it does not take. That includes every
call that torch refuses, so the error is torch's own. Whether a call gains is for the caller to judge.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled

from fusedops._torch import without_key
from fusedops.ops import matmul as _stacks
from fusedops.ops._plain_tensors import KERNEL_DTYPES, is_plain
from fusedops.ops.linear import layer

_without_autocast = without_key("AutocastCPU")


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if not (_is_dense(input) and _is_dense(weight) and (bias is None or _is_dense(bias))):
        return NotImplemented
    shape = weight.shape
    if len(shape) != 2 or not input.dim() or input.shape[-1] != shape[1]:
        return NotImplemented
    if bias is not None and bias.shape != (shape[0],):
        return NotImplemented
    return _in_one_dtype(layer.linear, input, weight, bias)


def addmm(input: Any, mat1: Any, mat2: Any, *rest: Any, beta: Any = 1, alpha: Any = 1, **others: Any) -> Any:
    """It takes a linear layer's form: a row as `input`, and no factors."""
    if rest or _any_given(others) or not (_is_one(beta) and _is_one(alpha)):
        return NotImplemented
    if not (_is_dense(input) and _is_dense(mat1) and _is_dense(mat2)) or mat1.dim() != 2 or mat2.dim() != 2:
        return NotImplemented
    return linear(mat1, mat2.t(), input[0] if input.dim() == 2 and input.shape[0] == 1 else input)


def matmul(input: Any, other: Any, **others: Any) -> Any:
    if _any_given(others) or not (_is_dense(input) and _is_dense(other) and input.dim() and other.dim()):
        return NotImplemented
    left, right = input.shape, other.shape
    if left[-1] != right[-2 if len(right) > 1 else 0]:
        return NotImplemented
    if left[:-2] != right[:-2] and not _broadcast(left[:-2], right[:-2]):
        return NotImplemented
    return _in_one_dtype(_matmul, input, other, None)


def bmm(input: Any, mat2: Any, *rest: Any, **others: Any) -> Any:
    if rest or _any_given(others) or not (_is_dense(input) and _is_dense(mat2)):
        return NotImplemented
    if input.dim() != 3 or mat2.dim() != 3 or input.shape[0] != mat2.shape[0] or input.shape[2] != mat2.shape[1]:
        return NotImplemented
    return _in_one_dtype(_matmul, input, mat2, None)


def _matmul(input: Tensor, other: Tensor, _: None) -> Any:
    """A factor without leading dimensions is a linear layer's weight, so its gradient is one product."""
    if other.dim() == 1:
        return layer.linear(input, other.unsqueeze(0)).squeeze(-1)
    if other.dim() == 2:
        return layer.linear(input, other.t())
    if input.dim() == 1:
        return layer.linear(other.mT, input.unsqueeze(0)).squeeze(-1)
    if input.dim() == 2:
        return layer.linear(other.mT, input).mT.clone(memory_format=torch.contiguous_format)
    if input.shape[:-2] != other.shape[:-2]:
        batch = torch.broadcast_shapes(input.shape[:-2], other.shape[:-2])
        input, other = input.expand(*batch, -1, -1), other.expand(*batch, -1, -1)
    return _stacks.ops.matmul(input, other)


def _in_one_dtype(function: Callable[..., Any], left: Tensor, right: Tensor, bias: Tensor | None) -> Any:
    """Casting here spares the op a trip through the dispatcher, and a frozen weight's backward a second cast."""
    if is_autocast_enabled("cpu"):
        lower = torch.get_autocast_dtype("cpu")
        left, right = _lowered(left, lower), _lowered(right, lower)
        bias = None if bias is None else _lowered(bias, lower)
        if not torch.compiler.is_compiling():
            with _without_autocast():
                return _in_one_dtype(function, left, right, bias)
    dtype = left.dtype
    if right.dtype is not dtype or (bias is not None and bias.dtype is not dtype) or dtype not in KERNEL_DTYPES:
        return NotImplemented
    return function(left, right, bias)


def _lowered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_kept = tensor.dtype is dtype or tensor.dtype is torch.float64 or not tensor.is_floating_point()
    return tensor if is_kept else tensor.to(dtype)


def _is_dense(x: Any) -> bool:
    return is_plain(x) and x.is_cpu


def _is_one(factor: Any) -> bool:
    return type(factor) in (int, float) and factor == 1


def _any_given(keywords: dict[str, Any]) -> bool:
    """`out`, or `out_dtype`."""
    return bool(keywords) and any(value is not None for value in keywords.values())


def _broadcast(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(reversed(left), reversed(right), strict=False))

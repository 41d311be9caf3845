"""Root-mean-square normalisation, as `torch.nn.functional` has it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusedops.ops._builtin import builtin
from fusedops.ops._plain_tensors import is_plain
from fusedops.ops.rms_norm import formula

ops = builtin("rms_norm")
ops.rms_norm.set_formula(formula.rms_norm)

# The dtypes that have kernels, each with the one that it is computed in.
_COMPUTED_IN = {
    torch.float64: torch.float64,
    torch.float32: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
}
# CUDA's autocast runs torch's norm in float32 in 2.13, and leaves it alone in 2.11.
_CUDA_AUTOCAST_WIDENS = torch.ops.aten.rms_norm.default.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCUDA)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`input / sqrt(mean(input**2) + eps) * weight`, with the mean over the trailing `normalized_shape`.

    bfloat16 and float16 are computed in float32, and rounded once. Under autocast the result has the dtype that the
    installed torch gives: the input's, except on CUDA in torch 2.13, where it is float32. The backward pass keeps only
    the input and the weight, and recomputes the mean.

    These calls fall back to torch's function:

    - a nested or sparse tensor, or a subclass such as DTensor
    - a dtype other than float64, float32, bfloat16 and float16, or float64 mixed with another
    - `eps` as a tensor

    Args:
        input: `[..., *normalized_shape]`. The result is contiguous, with the same shape and dtype.
        normalized_shape: the trailing sizes that the mean is taken over.
        weight: `[*normalized_shape]`. float32, bfloat16 and float16 may be mixed with the input's dtype.
        eps: by default the machine epsilon of float32, or of float64 for a float64 input.
    """
    _check_shapes(input, normalized_shape, weight)
    if not has_kernel(input, weight, eps):
        return torch.nn.functional.rms_norm(input, list(normalized_shape), weight, eps)
    computed_in = _COMPUTED_IN[input.dtype]
    if _CUDA_AUTOCAST_WIDENS and input.is_cuda and torch.is_autocast_enabled("cuda"):
        input = input.to(computed_in)
    eps = torch.finfo(computed_in).eps if eps is None else eps
    out: Tensor
    if len(normalized_shape) == 1:
        out = ops.rms_norm(input, weight, eps)
        return out
    out = ops.rms_norm(input.flatten(-len(normalized_shape)), None if weight is None else weight.flatten(), eps)
    return out.view(input.shape)


def has_kernel(input: Tensor, weight: Tensor | None, eps: float | None) -> bool:
    if isinstance(eps, Tensor) or not is_plain(input) or input.dtype not in _COMPUTED_IN:
        return False
    return weight is None or (is_plain(weight) and _COMPUTED_IN.get(weight.dtype) == _COMPUTED_IN[input.dtype])


def _check_shapes(input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None) -> None:
    """The errors have torch's types, and begin with its words."""
    if not isinstance(input, Tensor):
        raise TypeError(f"rms_norm: `input` must be a tensor, got {type(input).__name__}")
    if weight is not None and not isinstance(weight, Tensor):
        raise TypeError(f"rms_norm: `weight` must be a tensor or None, got {type(weight).__name__}")
    if not isinstance(normalized_shape, (list, tuple)):
        raise TypeError(f"rms_norm: `normalized_shape` must be a list of sizes, got {type(normalized_shape).__name__}")
    shape = tuple(normalized_shape)
    if not shape:
        raise RuntimeError("rms_norm: Expected normalized_shape to be at least 1-dimensional, got []")
    if weight is not None and weight.shape != shape:
        raise RuntimeError(
            f"rms_norm: Expected weight to be of same shape as normalized_shape {list(shape)}, got {list(weight.shape)}"
        )
    if not input.is_nested and input.shape[-len(shape) :] != shape:
        error = ValueError if input.dim() < len(shape) else RuntimeError
        raise error(
            f"rms_norm: Given normalized_shape={list(shape)}, `input` must end in those sizes, got {list(input.shape)}"
        )

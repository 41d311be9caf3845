"""Rules of the ops that reduce, repeat or pick elements. They read only the shape and dtype of `x`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.composite._binary import unbroadcast


def sum_grad(
    x: Tensor, grad_out: Tensor, axis: int | Sequence[int] = (), keepdim: bool = False, reduce_all: bool = False
) -> Tensor:
    """The gradient of x in its sum over `axis`: `grad_out` spread over x, in x's dtype.

    An empty `axis`, or `reduce_all`, means every axis.
    """
    listed = [] if reduce_all else axis if isinstance(axis, Sequence) else [axis]
    reduced = [_wrapped(each, x) for each in listed] or range(x.dim())
    if not keepdim:
        # Dynamo gets `in` wrong for a list of symbolic integers.
        kept = [1 if any(each == at for each in reduced) else size for at, size in enumerate(x.shape)]
        grad_out = grad_out.reshape(kept)
    return grad_out.to(x.dtype).expand(x.shape)


def expand_grad(x: Tensor, grad_out: Tensor) -> Tensor:
    """The gradient of x in its broadcast to a larger shape."""
    return unbroadcast(grad_out, x.shape)


def gather_grad(x: Tensor, index: Tensor, grad_out: Tensor, axis: int = 0) -> Tensor:
    """The gradient of x in `x.index_select(axis, index)`: zeros, with each slice of `grad_out` added at its index.

    `index` is `[n]`, `[n, 1]`, or 0-d to drop the axis. It may repeat entries, and a negative one counts from the end.
    """
    if index.dim() > 2 or (index.dim() == 2 and index.shape[1] != 1):
        raise ValueError(f"`index` must have shape [n], [n, 1] or [], got {list(index.shape)}")
    axis = _wrapped(axis, x)
    slices = grad_out.unsqueeze(axis) if index.dim() == 0 else grad_out
    entries = index.flatten().long()
    return slices.new_zeros(x.shape).index_add(axis, torch.where(entries < 0, entries + x.shape[axis], entries), slices)


def slice_grad(
    x: Tensor,
    grad_out: Tensor,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    decrease_axis: Sequence[int] = (),
) -> Tensor:
    """The gradient of x in its slice `start:end` along each of `axes`: `grad_out`, padded with zeros.

    The step is 1, and the bounds are Python's. `decrease_axis` lists sliced axes of length 1 that the result drops.
    """
    if not len(axes) == len(starts) == len(ends):
        raise ValueError(f"`axes`, `starts` and `ends` must be equally long, got {axes}, {starts} and {ends}")
    sliced_shape = list(x.shape)
    padding = [0, 0] * x.dim()  # before and after, last axis first
    for listed_axis, listed_start, listed_end in zip(axes, starts, ends, strict=True):
        axis = _wrapped(listed_axis, x)
        size = x.shape[axis]
        start, end = _clamped(listed_start, size), _clamped(listed_end, size)
        sliced_shape[axis] = end - start if end > start else 0
        padding[-2 * axis - 2] = start
        padding[-2 * axis - 1] = size - start - sliced_shape[axis]
    return F.pad(grad_out.reshape(sliced_shape) if len(decrease_axis) else grad_out, padding)


def _wrapped(axis: int, x: Tensor) -> int:
    rank = max(x.dim(), 1)
    if not -rank <= axis < rank:
        raise IndexError(f"axis {axis} is out of range for `x`, which has {x.dim()} axes")
    return axis + rank if axis < 0 else axis


def _clamped(bound: int, size: int) -> int:
    # Branches, since min and max would leave unsimplified symbolic sizes in a compiled graph.
    if bound < 0:
        return 0 if bound + size < 0 else bound + size
    return size if bound > size else bound

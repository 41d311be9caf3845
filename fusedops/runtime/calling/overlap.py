"""Whether elements share memory. Exact, since columns of one matrix interleave and yet may be written together."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

from torch import Tensor

from fusedops._torch import example_size, has_address, storage_identity

# (stride, largest index) for each dimension.
_Steps = list[tuple[int, int]]


def address_range(tensor: Tensor) -> range:
    """From its first byte to its last."""
    steps = _byte_steps(tensor)
    return range(0) if steps is None else range(tensor.data_ptr(), tensor.data_ptr() + _span(steps) + 1)


def storage_range(tensor: Tensor) -> range:
    """A tensor that came back from NumPy has a storage of its own, so only addresses tell what it shares."""
    storage = tensor.untyped_storage()
    return range(start := storage.data_ptr(), start + storage.nbytes())


class AddressRanges:
    """Sorted, since an optimiser's step may take thousands of tensors."""

    def __init__(self, ranges: Iterable[range]) -> None:
        ranges = list(filter(None, ranges))
        self._starts = sorted([each.start for each in ranges])
        self._stops = sorted([each.stop for each in ranges])

    def meeting(self, other: range) -> int:
        """How many of them have a byte in common with it."""
        return bisect_left(self._starts, other.stop) - bisect_right(self._stops, other.start) if other else 0


def overlaps_itself(tensor: Tensor) -> bool:
    if (has_address(tensor) and tensor.is_contiguous()) or (steps := _steps(tensor, 1)) is None:
        return False
    # Two indices first differ in some dimension, and the finer ones must then make up for it.
    for at, (stride, last) in enumerate(steps):
        finer = steps[at + 1 :]
        if _is_sum(_span(finer) - stride, [(stride, last - 1), *((step, 2 * most) for step, most in finer)]):
            return True
    return False


def overlapping_pair(tensors: Sequence[Tensor]) -> tuple[int, int] | None:
    """The positions of two tensors that have a byte in common."""
    by_address = all(map(has_address, tensors))
    extents = []  # (memory, first byte, last byte, position)
    for position, tensor in enumerate(tensors):
        if by_address and tensor.is_contiguous():
            size = tensor.nbytes
        else:
            steps = _byte_steps(tensor)
            size = 0 if steps is None else _span(steps) + 1
        if size and by_address:
            extents.append((tensor.get_device(), tensor.data_ptr(), tensor.data_ptr() + size - 1, position))
        elif size and (offset := example_size(tensor.storage_offset())) is not None:
            first = offset * tensor.itemsize
            extents.append((storage_identity(tensor), first, first + size - 1, position))
    extents.sort()
    for at, (memory, first, last, position) in enumerate(extents):
        for later in range(at + 1, len(extents)):
            other_memory, other_first, other_last, other = extents[later]
            if other_memory != memory or other_first > last:
                break
            # One tensor counts up from its first byte, and the other down from its last.
            if _is_sum(
                other_last - first, (_byte_steps(tensors[position]) or []) + (_byte_steps(tensors[other]) or [])
            ):
                return min(position, other), max(position, other)
    return None


def _steps(tensor: Tensor, unit: int) -> _Steps | None:
    """Coarsest first. None for a tensor that is empty, or whose sizes depend on data that tracing has not got."""
    steps = []
    for size, stride in zip(map(example_size, tensor.shape), map(example_size, tensor.stride()), strict=True):
        if not size or stride is None:
            return None
        if size > 1:
            steps.append((stride * unit, size - 1))
    return sorted(steps, reverse=True)


def _byte_steps(tensor: Tensor) -> _Steps | None:
    steps = _steps(tensor, tensor.itemsize)
    return None if steps is None else [*steps, (1, tensor.itemsize - 1)]


def _span(steps: _Steps) -> int:
    return sum(stride * last for stride, last in steps)


def _is_sum(total: int, steps: _Steps) -> bool:
    """Whether some indices give sum(stride * index) == total."""
    merged: _Steps = []
    for stride, last in sorted(step for step in steps if all(step)):
        # A stride that continues a finer one without a gap only lengthens it. This keeps the search short.
        for at, (finer, most) in enumerate(merged):
            if stride % finer == 0 and stride // finer <= most + 1:
                merged[at] = finer, most + stride // finer * last
                break
        else:
            merged.append((stride, last))
    return _search(total, merged)


def _search(total: int, steps: _Steps) -> bool:
    if not steps:
        return total == 0
    if total % math.gcd(*(stride for stride, _ in steps)):
        return False
    *finer, (stride, last) = steps
    least = max(0, -((_span(finer) - total) // stride))
    return any(_search(total - index * stride, finer) for index in range(least, min(last, total // stride) + 1))

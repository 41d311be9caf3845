"""Tensors made from sizes and numbers."""

from collections.abc import Sequence
from typing import Any

import torch

from fusedops.fusing.arrays import Array, Value, expanded, pointwise, promoted
from fusedops.fusing.checks import require_all
from fusedops.fusing.context import Unsupported, current
from fusedops.fusing.functions.elementwise import add, cast, mul, select
from fusedops.fusing.functions.table import implements
from fusedops.fusing.functions.views import sizes_of, stack, unsqueeze
from fusedops.fusing.graph import Node, equal, node
from fusedops.fusing.numbers import number_of, scalar, size_of
from fusedops.fusing.sizes import REST, ZERO, Index, Size, fixed


def _filled(shape: Sequence[Size], value: Value, dtype: torch.dtype) -> Array:
    return expanded(cast(value, dtype), tuple(shape))


def _define_constant(name: str, value: int) -> None:
    @implements(f"torch.{name}")
    def fresh(*sizes: Any, size: Any = None, dtype: Any = None, device: Any = None) -> Array:
        return _filled(sizes_of(sizes or [size]), value, dtype or torch.get_default_dtype())

    @implements(f"new_{name}")
    def beside(input: Array, *sizes: Any, size: Any = None, dtype: Any = None, device: Any = None) -> Array:
        return _filled(sizes_of(sizes or [size]), value, dtype or input.dtype)

    @implements(f"{name}_like")
    def like(input: Array, *, dtype: Any = None, device: Any = None) -> Array:
        return _filled(input.shape, value, dtype or input.dtype)


_define_constant("zeros", 0)
_define_constant("ones", 1)


@implements("full")
def full(size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return _filled(sizes_of([size]), fill_value, dtype or promoted(fill_value))


@implements("new_full")
def new_full(input: Array, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return _filled(sizes_of([size]), fill_value, dtype or input.dtype)


@implements("full_like")
def full_like(input: Array, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return _filled(input.shape, fill_value, dtype or input.dtype)


@implements("torch.tensor torch.as_tensor")
def tensor(data: Any, *, dtype: Any = None, device: Any = None) -> Array:
    if isinstance(data, list | tuple):
        return stack([tensor(item, dtype=dtype) for item in data])
    if isinstance(data, Array):
        raise Unsupported("this is a tensor already: write x.to(dtype), or x.detach()")
    return cast(data, dtype or promoted(data))


@implements("torch.scalar_tensor", recorded_as="torch.tensor")
def scalar_tensor(s: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return tensor(s, dtype=dtype or torch.get_default_dtype())


implements("new_tensor")(lambda input, data, *, dtype=None, device=None: tensor(data, dtype=dtype or input.dtype))


def counting(size: Size) -> Array:
    """0, 1, 2, ..."""
    current().uses_rest_size |= size == REST

    def element(index: Index) -> Node:
        ((offset, axis),) = index
        start = scalar(number_of(offset), "int")
        if axis is None:
            return start
        variable = node("index", (), axis, "int", [axis])
        return variable if offset == ZERO else variable + start

    return Array([size], torch.int64, element)


@implements("arange")
def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None) -> Array:
    start, end = (0, start) if end is None else (start, end)
    dtype = dtype or promoted(start, end, step)
    if all(isinstance(each, int | float) for each in (start, end, step)):
        count: Size | None = fixed(len(torch.arange(start, end, step, device="cpu")))
    else:
        span = size_of(end - start)
        count = span.divided(step) if isinstance(step, int) else None
    if count is None:
        raise Unsupported("arange's step must divide its length: declare the size as a multiple, such as 2*D")
    (count,) = sizes_of([number_of(count)])
    steps = counting(count)
    return cast(steps if repr((start, step)) == "(0, 1)" else add(mul(steps, step), start), dtype)


@implements("eye")
def eye(n: Any, m: Any = None, *, dtype: Any = None, device: Any = None) -> Array:
    rows, cols = map(counting, sizes_of([n, n if m is None else m]))
    return cast(pointwise(equal, (unsqueeze(rows, -1), cols), torch.bool, "int"), dtype or torch.get_default_dtype())


def _triangle(input: Array, diagonal: Any, is_lower: bool) -> Array:
    rows, cols = (counting(input.shape[input.dim(dim)]) for dim in (-2, -1))
    values = (unsqueeze(add(rows, diagonal), -1), cols)
    kept = pointwise(lambda row, col: col <= row if is_lower else col >= row, values, torch.bool, "int")
    return select(kept, input, False)


implements("tril")(lambda input, diagonal=0: _triangle(input, diagonal, True))
implements("triu")(lambda input, diagonal=0: _triangle(input, diagonal, False))


@implements("F.one_hot")
def one_hot(input: Array, num_classes: Any = -1) -> Array:
    if isinstance(num_classes, int) and num_classes < 0:
        raise Unsupported("one_hot needs num_classes, such as logits.shape[-1]")
    is_valid = pointwise(lambda label, count: (label >= 0) & (label < count), (input, num_classes), torch.bool, "int")
    require_all(is_valid, "one_hot needs labels from 0 to num_classes - 1")
    values = (unsqueeze(input, -1), counting(*sizes_of([num_classes])))
    return pointwise(equal, values, torch.int64, "int")

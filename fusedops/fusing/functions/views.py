"""Shapes, indices, and cutting and joining along a dimension."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from fusedops.fusing.arrays import Array, broadcast_shape, expanded, joined, narrowed, promoted, rearranged
from fusedops.fusing.context import Unsupported, require
from fusedops.fusing.functions.elementwise import cast
from fusedops.fusing.functions.table import implements
from fusedops.fusing.numbers import Number, number_of, shape_of, size_of
from fusedops.fusing.sizes import ONE, REST, ZERO, Size, fixed, shape_text


def listed(items: Sequence[Any]) -> list[Any]:
    """torch takes f(1, 2) and f((1, 2)) alike."""
    return list(items[0] if len(items) == 1 and isinstance(items[0], list | tuple) else items)


def sizes_of(items: Sequence[Any]) -> list[Size]:
    sizes = list(map(size_of, listed(items)))
    for size in sizes:
        require(size, "a shape")
    return sizes


@implements("Tensor.size")
def size(input: Array, dim: int | None = None) -> Any:
    return shape_of(input.shape) if dim is None else number_of(input.shape[input.dim(dim)])


@implements("Tensor.dim Tensor.ndimension")
def rank(input: Array) -> int:
    if REST in input.shape:
        raise Unsupported(f"a tensor of shape {shape_text(input.shape)} has no fixed number of dimensions")
    return len(input.shape)


@implements("numel nelement")
def numel(input: Array) -> Any:
    return functools.reduce(operator.mul, map(number_of, input.shape), 1)


implements("is_floating_point")(lambda input: input.kind == "real")


@implements("unsqueeze")
def unsqueeze(input: Array, dim: int) -> Array:
    dims: list[int | None] = list(range(len(input.shape)))
    dims.insert(input.dim(dim, inserting=True), None)
    return rearranged(input, dims)


@implements("squeeze")
def squeeze(input: Array, dim: Any = None) -> Array:
    rank = len(input.shape)
    dims = range(rank) if dim is None else list(map(input.dim, listed([dim])))
    if any(input.shape[each].terms for each in dims):
        raise Unsupported(
            f"whether squeeze changes {shape_text(input.shape)} depends on the sizes: name a dim of size 1"
        )
    return rearranged(input, [each for each in range(rank) if each not in dims or input.shape[each] != ONE])


@implements("transpose swapaxes swapdims")
def transpose(input: Array, dim0: int, dim1: int) -> Array:
    dims = list(range(len(input.shape)))
    a, b = input.dim(dim0), input.dim(dim1)
    dims[a], dims[b] = b, a
    return rearranged(input, dims)


@implements("t")
def reversed_dims(input: Array) -> Array:
    return rearranged(input, range(rank(input))[::-1])


@implements("permute")
def permute(input: Array, *order: Any, dims: Any = None) -> Array:
    places = list(map(input.dim, listed(order or [dims])))
    if sorted(places) != list(range(rank(input))):
        raise Unsupported(f"permute must name each dimension of {shape_text(input.shape)} once")
    return rearranged(input, places)


@implements("movedim moveaxis")
def movedim(input: Array, source: int, destination: int) -> Array:
    moved = input.dim(source)
    dims = [dim for dim in range(len(input.shape)) if dim != moved]
    dims.insert(rearranged(input, dims).dim(destination, inserting=True), moved)
    return rearranged(input, dims)


@implements("expand broadcast_to")
def expand(input: Array, *sizes: Any, size: Any = None) -> Array:
    wanted = list(map(size_of, listed(sizes or [size])))
    own = [ONE] * (len(wanted) - len(input.shape)) + list(input.shape)
    shape = tuple(mine if each == fixed(-1) else each for each, mine in zip(wanted, own, strict=False))
    if broadcast_shape([input.shape, shape]) != shape:
        raise Unsupported(f"cannot expand {shape_text(input.shape)} to {shape_text(wanted)}")
    for each in shape:
        require(each, "a shape")
    return expanded(input, shape)


implements("expand_as")(lambda input, other: expand(input, shape_of(other.shape)))


@implements("broadcast_tensors")
def broadcast_tensors(*tensors: Array) -> tuple[Array, ...]:
    shape = broadcast_shape([each.shape for each in tensors])
    return tuple(expanded(each, shape) for each in tensors)


@implements("reshape view")
def reshape(input: Array, *sizes: Any, shape: Any = None) -> Array:
    """Only where it adds or drops dimensions of size 1."""
    wanted = list(map(size_of, listed(sizes or [shape])))
    own = [dim for dim, each in enumerate(input.shape) if each != ONE]
    long = [each for each in wanted if each != ONE]
    pairs = list(zip(long, (input.shape[dim] for dim in own), strict=False))
    if len(long) != len(own) or any(new != old and (new != fixed(-1) or old == REST) for new, old in pairs):
        raise Unsupported(
            f"fuse cannot reshape {shape_text(input.shape)} to {shape_text(wanted)}. Declare the dimensions apart and "
            "reshape outside the function, or use chunk, unbind, cat and stack"
        )
    remaining = iter(own)
    return rearranged(input, [None if each == ONE else next(remaining) for each in wanted])


implements("view_as reshape_as")(lambda input, other: reshape(input, shape_of(other.shape)))


def _offset(value: Any, length: Size) -> Size:
    """A negative one counts from the end. Its sign is decided here for every call, and a call checks it."""
    offset = size_of(value)
    names = dict(length.terms).keys()
    if offset.can_reach(ZERO) or (names and names <= {name for name, factor in offset.terms if factor > 0}):
        return offset  # as 2, D or N - k
    # x[:-k] is empty for k = 0, and not all of x. That is no different if x is then empty too.
    if offset.constant or length.constant or not names <= dict(offset.terms).keys():
        require(ZERO - offset - ONE, "an index that counts from the end")
    return length + offset


@implements("narrow")
def narrow(input: Array, dim: int, start: Any, length: Any) -> Array:
    place = input.dim(dim)
    return narrowed(input, place, _offset(start, input.shape[place]), size_of(length))


def _picked(input: Array, place: int, index: Any) -> Array:
    one = narrowed(input, place, _offset(index, input.shape[place]), ONE)
    return rearranged(one, [dim for dim in range(len(input.shape)) if dim != place])


implements("select")(lambda input, dim, index: _picked(input, input.dim(dim), index))


def _sliced(input: Array, place: int, item: slice) -> Array:
    if not (item.step is None or (isinstance(item.step, int) and item.step == 1)):
        raise Unsupported("a slice cannot have a step: declare the pairs as [..., D, 2], and unbind(-1) them")
    length = input.shape[place]
    ends = [
        default if end is None else _offset(end, length) for end, default in ((item.start, ZERO), (item.stop, length))
    ]
    if not any(each.terms for each in (length, *ends)):
        ends = [fixed(min(max(end.constant, 0), length.constant)) for end in ends]
    return narrowed(input, place, ends[0], ends[1] - ends[0])


@implements("__getitem__")
def index(input: Array, key: Any) -> Array:
    items = list(key) if isinstance(key, tuple) else [key]
    if any(
        isinstance(item, bool) or not (item is ... or isinstance(item, int | Number | slice | None)) for item in items
    ):
        raise Unsupported(
            "an index may hold only integers, slices, None and `...`. To pick by a tensor, compare it with arange, "
            "and sum torch.where(match, x, 0)"
        )
    gaps = [at for at, item in enumerate(items) if item is ...]
    if len(gaps) > 1 or sum(item is not None for item in items) - len(gaps) > len(input.shape):
        raise Unsupported(f"too many indices for a tensor of shape {shape_text(input.shape)}")
    before, after = (items[: gaps[0]], items[gaps[0] + 1 :]) if gaps else (items, [])
    for side, dim, step in ((before, 0, 1), (after[::-1], -1, -1)):
        for item in side:
            if item is None:
                input = unsqueeze(input, dim)
            else:
                input = (_sliced if isinstance(item, slice) else _picked)(input, input.dim(dim), item)
            dim += step if item is None or isinstance(item, slice) else 0
    return input


@implements("unbind")
def unbind(input: Array, dim: int = 0) -> tuple[Array, ...]:
    place = input.dim(dim)
    if (count := input.shape[place]).terms:
        raise Unsupported(
            f"cannot take apart a dimension of size {count}: declare a number, or loop with fusedops.scan"
        )
    return tuple(_picked(input, place, at) for at in range(count.constant))


@implements("split split_with_sizes")
def split(input: Array, split_size_or_sections: Any = None, dim: int = 0, split_size: Any = None) -> tuple[Array, ...]:
    place = input.dim(dim)
    total, given = input.shape[place], split_size if split_size_or_sections is None else split_size_or_sections
    if isinstance(given, list | tuple):
        lengths = sizes_of([given])
    elif not total.terms and isinstance(given, int):
        lengths = [fixed(min(given, total.constant - start)) for start in range(0, total.constant, given)]
    else:
        counts = [factor // each for (_, factor), (_, each) in zip(total.terms, size_of(given).terms, strict=False)]
        lengths = [size_of(given)] * max(counts, default=0)
    if sum(lengths, ZERO) != total:
        raise Unsupported(f"cannot split a dimension of size {total} into {given}")
    return tuple(narrowed(input, place, sum(lengths[:at], ZERO), length) for at, length in enumerate(lengths))


@implements("chunk")
def chunk(input: Array, chunks: int, dim: int = 0) -> tuple[Array, ...]:
    total = input.shape[input.dim(dim)]
    if not total.terms:
        return split(input, -(-total.constant // chunks), dim)
    if (length := total.divided(chunks)) is None:
        raise Unsupported(f"cannot cut a dimension of size {total} into {chunks}: declare it as {chunks}*N")
    return split(input, [number_of(length)] * chunks, dim)


@implements("cat concat concatenate")
def cat(tensors: Sequence[Array], dim: int = 0) -> Array:
    dtype = promoted(*tensors)
    return joined([cast(each, dtype) for each in tensors], tensors[0].dim(dim))


@implements("stack")
def stack(tensors: Sequence[Array], dim: int = 0) -> Array:
    return cat([unsqueeze(each, dim) for each in tensors], dim)

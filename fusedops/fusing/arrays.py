"""A traced tensor: a shape, a dtype, and a function from an index to the node that is there.

Views cost nothing, since they only change the index. A `cat` cuts a dimension into segments, and whatever runs over
that dimension runs over each segment in turn, so no loop ever has to choose between pieces.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from fusedops.fusing import graph
from fusedops.fusing.context import Unsupported, current, require
from fusedops.fusing.graph import Kind, Node, Source, Write, apply, constant, where
from fusedops.fusing.numbers import Number, Scalar, kind_of, scalar
from fusedops.fusing.sizes import (
    FIRST,
    ONE,
    REST,
    ZERO,
    Axis,
    Index,
    Position,
    Size,
    axes_of,
    index_over,
    shape_text,
)

Cuts = tuple[Size, ...]
MAX_RANK = 12  # with a scan's steps and the workers' copies, still within the kernels' kMostDims
_CATEGORIES = {"bool": 0, "int": 1, "real": 2}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Array:
    def __init__(
        self, shape: Iterable[Size], dtype: torch.dtype, element: Callable[[Index], Node], cuts: Sequence[Cuts] = ()
    ) -> None:
        self.shape = tuple(shape)
        if len(self.shape) > MAX_RANK:
            raise Unsupported(f"a tensor may have at most {MAX_RANK} dimensions, with `...` as one")
        self.dtype = dtype
        self.kind = kind_of_dtype(dtype)
        self.cuts = tuple(cuts) or ((),) * len(self.shape)
        self._element = element
        self._nodes: dict[Index, Node] = {}
        current().has_float64 |= dtype == torch.float64

    def at(self, index: Index) -> Node:
        """The node at this index, each of whose positions must stay within one segment."""
        if index not in self._nodes:
            self._nodes[index] = self._element(index)
        return self._nodes[index]

    def segments(self, dim: int) -> list[tuple[Size, Size]]:
        """The pieces between a dimension's cuts, as (offset, length)."""
        edges = [ZERO, *self.cuts[dim], self.shape[dim]]
        return [(start, end - start) for start, end in itertools.pairwise(edges)]

    def dim(self, dim: Any, *, inserting: bool = False) -> int:
        """The place in `shape` of torch's `dim`."""
        rank = len(self.shape) + inserting
        if not isinstance(dim, int) or not -rank <= dim < rank:
            raise Unsupported(f"a tensor of shape {shape_text(self.shape)} has no dimension {dim}")
        if REST in self.shape:
            at = self.shape.index(REST)
            if dim >= at + inserting if dim >= 0 else dim + rank <= at:
                raise Unsupported(
                    f"dimension {dim} reaches into the `...` of {shape_text(self.shape)}: count from the other end"
                )
        return dim % rank


Value = Array | Scalar


def kind_of_dtype(dtype: torch.dtype) -> Kind:
    if dtype not in (torch.bool, *_INTEGERS, *_FLOATS):
        raise Unsupported(f"fuse does not support {dtype}")
    return "real" if dtype in _FLOATS else "bool" if dtype == torch.bool else "int"


def reading(source: Source, dtype: torch.dtype) -> Array:
    return Array(source.shape, dtype, lambda index: graph.load(source, index))


def in_order(edges: Iterable[Size], size: Size) -> Cuts:
    """The cuts that these edges make in a dimension."""

    def compare(a: Size, b: Size) -> int:
        if a.can_reach(b) == b.can_reach(a):
            raise Unsupported(f"a dimension is cut at {a} and at {b}, and either might come first")
        return 1 if a.can_reach(b) else -1

    cuts = tuple(sorted(sorted(set(edges) - {ZERO, size}), key=functools.cmp_to_key(compare)))
    for start, end in itertools.pairwise([ZERO, *cuts, size] if cuts else []):
        require(end - start, "a slice or a cat")
    return cuts


def broadcast_shape(shapes: Sequence[Sequence[Size]]) -> tuple[Size, ...]:
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes)):
        given = {size for size in sizes if size is not None}
        if len(given if REST in given else given - {ONE}) > 1:
            raise Unsupported(
                f"the shapes {' and '.join(map(shape_text, shapes))} do not broadcast. "
                "Sizes that are equal need one name"
            )
        result.append(next(iter(given - {ONE}), ONE))
    return tuple(reversed(result))


def expanded(x: Array, shape: tuple[Size, ...]) -> Array:
    if x.shape == shape:
        return x
    lead = len(shape) - len(x.shape)

    def element(index: Index) -> Node:
        return x.at(tuple([FIRST if size == ONE else at for size, at in zip(x.shape, index[lead:], strict=True)]))

    return Array(shape, x.dtype, element, [*[()] * lead, *x.cuts])


def common_cuts(arrays: Sequence[Array], dim: int) -> Cuts:
    return in_order((cut for x in arrays for cut in x.cuts[dim]), arrays[0].shape[dim])


def promoted(*values: Value) -> torch.dtype:
    """torch's rule: a tensor of no dimensions counts only if it is of a higher kind, and likewise a number."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    for value in values:
        if isinstance(value, Array):
            tiers[not value.shape].append(value.dtype)
        elif isinstance(value, Number) and value.may_be_int:
            tiers[2].append(torch.float64)  # which keeps integers // 2 ** n exact up to 2 ** 53
        else:
            tiers[2].append({"bool": torch.bool, "int": torch.int64, "real": torch.get_default_dtype()}[kind_of(value)])
    dtypes = [functools.reduce(torch.promote_types, tier) for tier in tiers if tier]
    return max(dtypes, key=lambda dtype: _CATEGORIES[kind_of_dtype(dtype)])


def as_real(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def converted(value: Node, kind: Kind) -> Node:
    if value.kind == kind:
        return value
    if kind == "bool":
        return apply("ne", value, 0)
    return where(value, constant(1, kind), 0) if value.kind == "bool" else apply(f"to_{kind}", value, kind=kind)


def fitted(value: Node, dtype: torch.dtype) -> Node:
    """The value, converted to the dtype's kind. An integer wraps around at the dtype's limits."""
    value = converted(value, kind_of_dtype(dtype))
    if value.kind != "int" or dtype == torch.int64:
        return value
    limits = torch.iinfo(dtype)
    return apply("and", value - limits.min, limits.max - limits.min) + limits.min


def pointwise(
    function: Callable[..., Node],
    values: Sequence[Value],
    dtype: torch.dtype,
    kinds: Kind | Sequence[Kind] | None = None,
    shape: tuple[Size, ...] | None = None,
) -> Array:
    """`function` of the broadcast values' elements, which are first converted to `kinds`, by default the result's."""
    shapes = [value.shape for value in values if isinstance(value, Array)]
    shape = broadcast_shape(shapes) if shape is None else shape
    kinds = kinds or kind_of_dtype(dtype)
    wanted = [kinds] * len(values) if isinstance(kinds, str) else kinds
    operands = [
        (expanded(value, shape) if isinstance(value, Array) else scalar(value, kind), kind)
        for value, kind in zip(values, wanted, strict=True)
    ]
    arrays = [value for value, _ in operands if isinstance(value, Array)]

    def element(index: Index) -> Node:
        nodes = [converted(value.at(index), kind) if isinstance(value, Array) else value for value, kind in operands]
        return fitted(function(*nodes), dtype)

    return Array(shape, dtype, element, [common_cuts(arrays, dim) for dim in range(len(shape))] if arrays else ())


def reduced(op: str, x: Array, dims: Sequence[int], keepdim: bool) -> Array:
    """One of graph.REDUCTIONS over `dims`, which are places in the shape, with `...` as one."""
    if keepdim and any(x.shape[dim] == REST for dim in dims):
        raise Unsupported("keepdim cannot keep the dimensions of `...`: leave it out, and the result still broadcasts")
    time = current().time
    current().uses_rest_size |= any(x.shape[dim] == REST for dim in dims)
    kept = [dim for dim in range(len(x.shape)) if keepdim or dim not in dims]
    join = {"sum": "add", "min": "minimum"}.get(op, "maximum")

    def element(index: Index) -> Node:
        parts = []
        for spans in itertools.product(*map(x.segments, dims)):
            inner = index_over(spans, [time, *axes_of(index)])
            positions = dict(zip(kept, index, strict=True)) | dict(zip(dims, inner, strict=True))
            value = x.at(tuple([positions[dim] for dim in range(len(x.shape))]))
            parts.append(graph.reduce(op, value, axes_of(inner)))
        return functools.reduce(lambda a, b: apply(join, a, b), parts)

    shape = [ONE if dim in dims else x.shape[dim] for dim in kept]
    return Array(shape, x.dtype, element, [() if dim in dims else x.cuts[dim] for dim in kept])


def rearranged(x: Array, dims: Sequence[int | None]) -> Array:
    """Its dimensions in this order, with one of size 1 for each None. Those left out must have size 1."""

    def element(index: Index) -> Node:
        positions = dict(zip(dims, index, strict=True))
        return x.at(tuple([positions.get(dim, FIRST) for dim in range(len(x.shape))]))

    shape = [ONE if dim is None else x.shape[dim] for dim in dims]
    return Array(shape, x.dtype, element, [() if dim is None else x.cuts[dim] for dim in dims])


def narrowed(x: Array, dim: int, start: Size, length: Size) -> Array:
    for margin in (start, length, x.shape[dim] - start - length):
        require(margin, "a slice or an index")
    edges = [ZERO, *in_order([*x.cuts[dim], start, start + length], x.shape[dim]), x.shape[dim]]
    inside = edges[edges.index(start) + 1 : edges.index(start + length)]

    def element(index: Index) -> Node:
        return x.at(_with(index, dim, Position(index[dim].offset + start, index[dim].axis)))

    return Array(
        _with(x.shape, dim, length), x.dtype, element, _with(x.cuts, dim, tuple(cut - start for cut in inside))
    )


def joined(pieces: Sequence[Array], dim: int) -> Array:
    """torch.cat, of pieces that have one dtype."""
    if len({_with(piece.shape, dim, ONE) for piece in pieces}) > 1:
        shapes = " and ".join(shape_text(piece.shape) for piece in pieces)
        raise Unsupported(f"cannot join tensors of the shapes {shapes}")
    pieces = [piece for piece in pieces if piece.shape[dim] != ZERO] or pieces[:1]
    *starts, size = itertools.accumulate((piece.shape[dim] for piece in pieces), initial=ZERO)
    placed = list(zip(starts, pieces, strict=True))

    def element(index: Index) -> Node:
        offset, axis = index[dim]
        start, piece = next((start, piece) for start, piece in reversed(placed) if offset.can_reach(start))
        return piece.at(_with(index, dim, Position(offset - start, axis)))

    own = in_order((start + cut for start, piece in placed for cut in (ZERO, *piece.cuts[dim])), size)
    cuts = [own if other == dim else common_cuts(pieces, other) for other in range(len(pieces[0].shape))]
    return Array(_with(pieces[0].shape, dim, size), pieces[0].dtype, element, cuts)


def writes_of(x: Array, time: Axis | None = None) -> list[Write]:
    """The writes that store it, one for each combination of segments."""
    written = current().written
    in_use = {axis for item in written if isinstance(item, Node) for axis in item.axes}

    def new_work(write: Write) -> int:
        return len(graph.reachable([write.value], lambda item: [] if item in written else graph.inputs_of(item)))

    writes = []
    for spans in itertools.product(*map(x.segments, range(len(x.shape)))):
        lowest = index_over(spans, [time])
        # Where two dimensions have one size, swapping their variables may give nodes that are computed already.
        choices = [
            [at, *(Position(at.offset, axis) for axis in sorted(in_use - {time, at.axis}) if axis.size == length)]
            for at, (_, length) in zip(lowest, spans, strict=True)
        ]
        indices = [each for each in itertools.product(*choices) if len(set(axes_of(each))) == len(axes_of(lowest))]
        writes.append(min((Write(index, x.at(index)) for index in indices), key=new_work))
    return writes


def stored(x: Array) -> Source:
    return Source("temporary", x.shape, x.kind, writes=writes_of(x))


def _with(items: tuple[Any, ...], at: int, item: Any) -> tuple[Any, ...]:
    return (*items[:at], item, *items[at + 1 :])

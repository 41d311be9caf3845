"""Less common functions of torch, each a few calls of the others."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fusedops.fusing.arrays import Array, narrowed, pointwise, rearranged
from fusedops.fusing.context import Unsupported
from fusedops.fusing.functions import reductions, views
from fusedops.fusing.functions.elementwise import cast, for_accumulating, mul, numeric, real, select, sloped, sub
from fusedops.fusing.functions.factories import eye, new_full
from fusedops.fusing.functions.table import implements
from fusedops.fusing.graph import Node, apply, equal, is_nan, where
from fusedops.fusing.numbers import number_of, shape_of, size_of
from fusedops.fusing.sizes import ONE, ZERO


def _logit(x: Node, low: Node | None = None) -> Node:
    inside = x if low is None else where(x < low, low, where(x > 1 - low, 1 - low, x))
    is_outside = (x < 0) | (x > 1) if low is None else (x < low) | (x > 1 - low)
    slope = where(is_outside, math.nan if low is None else 0, 1 / (x * (1 - x)))
    return sloped(apply("log", inside / (1 - inside)), x, slope)


def _softshrink(x: Node, limit: Node) -> Node:
    return where(x > limit, x - limit, where(x < -limit, x + limit, apply("detach", x * 0)))


implements("logit special.logit")(lambda input, eps=None: real(_logit, input, *[eps] * (eps is not None)))
implements("F.softshrink")(lambda input, lambd=0.5: real(_softshrink, input, lambd))
implements("hardshrink")(lambda input, lambd=0.5: real(lambda x, at: where(apply("abs", x) <= at, 0, x), input, lambd))
implements("deg2rad")(lambda input: mul(input, math.pi / 180))
implements("rad2deg")(lambda input: mul(input, 180 / math.pi))
implements("isposinf")(lambda input: pointwise(lambda x: equal(x, math.inf), [input], torch.bool, "real"))
implements("isneginf")(lambda input: pointwise(lambda x: equal(x, -math.inf), [input], torch.bool, "real"))
implements("F.softmin")(lambda input, dim=None, dtype=None: reductions.softmax(mul(input, -1), dim, dtype))
implements("count_nonzero")(lambda input, dim=None: reductions.total(cast(input, torch.bool), dim))
implements("linalg.vecdot")(lambda x, y, *, dim=-1: reductions.total(mul(x, y), dim))


@implements("prelu")
def prelu(input: Array, weight: Array) -> Array:
    """The weight runs along dimension 1."""
    if weight.shape not in ((), (ONE,)):
        weight = views.reshape(weight, -1, *[1] * (views.rank(input) - 2))
    elif weight.shape:
        weight = views.squeeze(weight, 0)
    return real(lambda x, slope: x * where(x > 0, 1, slope), input, weight)


@implements("nansum")
def nansum(input: Array, dim: Any = None, keepdim: bool = False) -> Array:
    return reductions.total(numeric(lambda x: where(is_nan(x), 0, x), input), dim, keepdim)


@implements("diff")
def diff(input: Array, *, dim: int = -1) -> Array:
    place = input.dim(dim)
    return sub(*(narrowed(input, place, start, input.shape[place] - ONE) for start in (ONE, ZERO)))


@implements("roll")
def roll(input: Array, shifts: Any, dims: Any) -> Array:
    for shift, dim in zip(*(each if isinstance(each, Sequence) else [each] for each in (shifts, dims)), strict=True):
        size, distance = input.shape[input.dim(dim)], size_of(shift)
        cut = size - distance if distance.can_reach(ZERO) else ZERO - distance
        input = views.cat(views.split(input, [number_of(cut), number_of(size - cut)], dim)[::-1], dim)
    return input


@implements("F.pad")
def pad(input: Array, pad: Sequence[Any], mode: str = "constant", value: Any = 0) -> Array:
    """A negative width crops, as in the shift by one step F.pad(x, (0, 0, 1, -1))."""
    if mode != "constant":
        raise Unsupported('fuse pads only with mode="constant": write another with slices and cat')
    for dim, pair in zip(range(-1, -len(pad) - 1, -1), zip(pad[::2], pad[1::2], strict=True), strict=False):
        place, widths = input.dim(dim), list(map(size_of, pair))
        front, back = (ZERO if width.can_reach(ZERO) else ZERO - width for width in widths)
        kept = narrowed(input, place, front, input.shape[place] - front - back)
        before, after = (
            new_full(input, shape_of((*input.shape[:place], length, *input.shape[place + 1 :])), value)
            for length in (widths[0] + front, widths[1] + back)
        )
        input = views.cat([before, kept, after], dim)
    return input


@implements("Tensor.repeat")
def repeat(input: Array, *counts: Any) -> Array:
    times = views.sizes_of(counts)
    while views.rank(input) < len(times):
        input = views.unsqueeze(input, 0)
    for dim, count in enumerate(times):
        if input.shape[dim] == ONE:
            input = views.expand(input, [number_of(count) if each == dim else -1 for each in range(len(times))])
        elif count.terms or not count.constant:
            raise Unsupported("fuse repeats a dimension longer than 1 only a fixed number of times")
        else:
            input = views.cat([input] * count.constant, dim)
    return input


@implements("prod")
def prod(input: Array, dim: int, keepdim: bool = False) -> Array:
    """Over a fixed size, such as a box's two sides."""
    product = functools.reduce(mul, views.unbind(for_accumulating(input), dim))
    return views.unsqueeze(product, dim) if keepdim else product


@implements("flip")
def flip(input: Array, *given: Any, dims: Any = None) -> Array:
    for dim in views.listed(given or [dims]):
        if input.shape[input.dim(dim)].terms:
            raise Unsupported("fuse flips only a dimension of fixed size. For a scan, pass reverse=True")
        input = views.stack(views.unbind(input, dim)[::-1], dim)
    return input


@implements("cross")
def cross(input: Array, other: Array, dim: int | None = None) -> Array:
    if dim is None:
        raise Unsupported("cross needs its dim")
    (a0, a1, a2), (b0, b1, b2) = views.unbind(input, dim), views.unbind(other, dim)
    terms = (a1, b2, a2, b1), (a2, b0, a0, b2), (a0, b1, a1, b0)
    return views.stack([sub(mul(a, b), mul(c, d)) for a, b, c, d in terms], dim)


implements("linalg.cross")(lambda input, other, *, dim=-1: cross(input, other, dim))


@implements("diag_embed")
def diag_embed(input: Array) -> Array:
    return select(eye(views.size(input, -1), dtype=torch.bool), views.unsqueeze(input, -1), False)


@implements("diagonal")
def diagonal(input: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    places = input.dim(dim1), input.dim(dim2)
    if offset or input.shape[places[0]] != input.shape[places[1]]:
        raise Unsupported("fuse takes only the main diagonal, of a square")
    square = rearranged(input, [*(dim for dim in range(len(input.shape)) if dim not in places), *places])
    kept = select(eye(views.size(square, -1), dtype=torch.bool), square, False)
    return reductions.total(kept, -2, dtype=input.dtype)


@implements("diag")
def diag(input: Array) -> Array:
    return diag_embed(input) if views.rank(input) == 1 else diagonal(input)


implements("trace")(lambda input: reductions.total(diagonal(input)))

"""Sums, extremes, and what is built on them."""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch

from fusedops.fusing.arrays import Array, as_real, pointwise, rearranged, reduced
from fusedops.fusing.context import Unsupported, require
from fusedops.fusing.functions.elementwise import (
    absolute,
    cast,
    clamp,
    div,
    for_accumulating,
    mul,
    numeric,
    power,
    primitive,
    real,
    sloped,
    sub,
)
from fusedops.fusing.functions.factories import counting
from fusedops.fusing.functions.table import implements
from fusedops.fusing.graph import Kind, Node, apply, equal, is_nan, where
from fusedops.fusing.numbers import number_of, size_of
from fusedops.fusing.sizes import ONE, REST, shape_text

_LARGEST_INDEX = 2**63 - 1


class Extreme(NamedTuple):
    values: Array
    indices: Array


def _places(input: Array, dim: Any) -> list[int]:
    dims = [] if dim is None else list(dim) if isinstance(dim, list | tuple) else [dim]
    if not dims or (not input.shape and dims in ([0], [-1])):
        return list(range(len(input.shape)))
    if len(places := sorted(set(map(input.dim, dims)))) < len(dims):
        raise Unsupported(f"dim={dim} names a dimension twice")
    return places


def _count(input: Array, dim: Any) -> Any:
    return functools.reduce(operator.mul, (number_of(input.shape[place]) for place in _places(input, dim)), 1)


def _over(op: str, input: Array, dim: Any, keepdim: bool) -> Array:
    return reduced(op, input, _places(input, dim), keepdim)


def _beside(op: str, input: Array, dim: Any) -> Array:
    """The reduction, shaped so that it broadcasts against the input."""
    return _over(op, input, dim, len(_places(input, dim)) < len(input.shape))


@implements("sum")
def total(input: Array, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    input = for_accumulating(input, dtype)
    if input.kind == "bool":
        return cast(total(input, dim, keepdim), torch.bool)
    return numeric(lambda x: x, _over("sum", input, dim, keepdim))  # which wraps a narrow integer


@implements("mean")
def mean(input: Array, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    if not (dtype or input.dtype).is_floating_point:
        raise Unsupported("torch takes no mean of integers or truths: cast them first")
    return div(total(input, dim, keepdim, dtype=dtype), _count(input, dim))


def _centred(input: Array, dim: Any) -> Array:
    """The mean has no gradient here: its terms would only add up to zero."""
    return real(
        lambda x, sum, count: x - apply("detach", sum / count), input, _beside("sum", input, dim), _count(input, dim)
    )


@implements("var")
def var(input: Array, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None) -> Array:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = int(unbiased is not False) if correction is None else correction
    centred = _centred(input, dim)
    squares = total(mul(centred, centred), dim, keepdim)
    return real(lambda sum, count: sum / apply("maximum", count, 0), squares, _count(input, dim) - correction)


def _root(squares: Array) -> Array:
    """With a slope of zero at zero, as norms have."""
    return real(lambda x: sloped(apply("sqrt", x), x, where(equal(x, 0), 0, 0.5 / apply("sqrt", x))), squares)


implements("std")(lambda *args, **options: _root(var(*args, **options)))
implements("var_mean")(
    lambda input, dim=None, unbiased=None, keepdim=False, *, correction=None: (
        var(input, dim, unbiased, keepdim, correction=correction),
        mean(input, None if isinstance(dim, bool) else dim, keepdim),
    )
)


@implements("linalg.vector_norm")
def vector_norm(x: Array, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    x = cast(x, dtype or x.dtype)
    if not isinstance(ord, int | float) or ord not in (1, 2, math.inf):
        raise Unsupported("fuse has the norms of order 1, 2 and infinity: write another with pow and sum")
    if ord == 2:
        return _root(total(mul(x, x), dim, keepdim))
    return total(absolute(x), dim, keepdim) if ord == 1 else _extreme_or_nan("max", absolute(x), dim, keepdim)


@implements("norm")
def norm(input: Array, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@implements("linalg.norm")
def linalg_norm(A: Array, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    if ord is not None and len(_places(A, dim)) != 1:
        raise Unsupported("fuse has no matrix norms but Frobenius's")
    return vector_norm(A, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@implements("F.normalize")
def normalize(input: Array, p: Any = 2.0, dim: Any = None, eps: Any = 1e-12) -> Array:
    """torch passes its default dim itself, so an absent one was given as None."""
    return div(input, clamp(vector_norm(input, p, dim, True), eps))


def _extreme(op: str, input: Array, dim: Any, keepdim: bool) -> Array:
    for place in _places(input, dim):
        require(input.shape[place] - ONE, "a maximum or minimum")
    if input.kind == "bool":
        return cast(_over(op, cast(input, torch.float32), dim, keepdim), torch.bool)
    values = _over(op, input, dim, keepdim)
    if input.kind != "real" or not any(input.cuts[place] for place in _places(input, dim)):
        return values
    # The pieces of a cat are reduced one by one, but ties share the gradient evenly across them all.
    chosen = real(lambda x, best: where(equal(x, best), 1, 0), input, _beside(op, input, dim))
    shares = real(lambda x, own, count: sloped(x, x, own / count), input, chosen, _beside("sum", chosen, dim))
    return real(primitive("grafted"), values, total(shares, dim, keepdim))


def _extreme_or_nan(op: str, input: Array, dim: Any, keepdim: bool) -> Array:
    """As torch's max(): if the result is NaN, the NaNs share its gradient. amax gives NaN to every element."""
    values = _extreme(op, input, dim, keepdim)
    if input.kind != "real":
        return values
    chosen = real(lambda x, best: where(equal(x, best) | is_nan(x), 1, 0), input, _beside(op, input, dim))
    counts = _beside("sum", chosen, dim)
    shares = real(lambda x, own, count: where(own > 0, sloped(x, x, 1 / count), 0), input, chosen, counts)
    return real(primitive("grafted"), values, total(shares, dim, keepdim))


@implements("amax")
def amax(input: Array, dim: Any = None, keepdim: bool = False) -> Array:
    return _extreme("max", input, dim, keepdim)


implements("amin")(lambda input, dim=None, keepdim=False: _extreme("min", input, dim, keepdim))


def _any_or_all(op: str, input: Array, dim: Any = None, keepdim: bool = False) -> Array:
    ones = cast(cast(input, torch.bool), torch.float32)
    if dim not in ((), []):  # which for torch's other reductions means every dimension
        ones = _over(op, ones, dim, keepdim)
    return pointwise(lambda x: x > 0, [ones], torch.uint8 if input.dtype == torch.uint8 else torch.bool, "real")


implements("any")(functools.partial(_any_or_all, "max"))
implements("all")(functools.partial(_any_or_all, "min"))


def _positions(input: Array, dim: Any) -> Array:
    """Each element's index along `dim`, or in the flattened tensor."""
    result: Any = 0
    for place in _places(input, dim):
        dims = [0 if each == place else None for each in range(len(input.shape))]
        values = (result, number_of(input.shape[place]), rearranged(counting(input.shape[place]), dims))
        is_first = not isinstance(result, Array)
        result = pointwise(
            lambda before, size, at, is_first=is_first: at if is_first else before * size + at,
            values,
            torch.int64,
            shape=input.shape,
        )
    return result


def _first_extreme(op: str, input: Array, dim: Any, keepdim: bool) -> Array:
    _extreme(op, input, dim, keepdim)  # for its checks
    kind: Kind = "real" if input.kind == "real" else "int"
    input = input if input.kind != "bool" else cast(input, torch.int64)

    def candidate(x: Node, best: Node, at: Node) -> Node:
        return where(equal(x, best) | is_nan(x), at, _LARGEST_INDEX)

    values = (input, _beside(op, input, dim), _positions(input, dim))
    return _over("min", pointwise(candidate, values, torch.int64, (kind, kind, "int")), dim, keepdim)


def _define_extremes(op: str) -> None:
    @implements(f"arg{op}")
    def position(input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
        return _first_extreme(op, input, dim, keepdim)

    @implements(op)
    def extreme(input: Array, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Array | Extreme:
        if isinstance(other := dim if other is None else other, Array):
            return numeric(primitive(f"{op}imum"), input, other)
        if dim is None:
            return _extreme_or_nan(op, input, dim, keepdim)
        values = _extreme(op, input, dim, keepdim)
        if input.kind == "real":  # the gradient goes to the first of the ties
            operands = (input, _first_extreme(op, input, dim, True), _positions(input, dim))
            picked = pointwise(
                lambda x, best, at: where(equal(at, best), x, 0), operands, input.dtype, ("real", "int", "int")
            )
            values = real(primitive("grafted"), values, total(picked, dim, keepdim))
        return Extreme(values, _first_extreme(op, input, dim, keepdim))


_define_extremes("max")
_define_extremes("min")


def _shifted(input: Array, dim: Any, dtype: Any) -> Array:
    if dim is None:
        raise Unsupported("softmax needs its dim")
    input = cast(input, dtype or input.dtype)
    return real(lambda x, top: x - apply("detach", top), input, _beside("shift", input, dim))


@implements("softmax special.softmax")
def softmax(input: Array, dim: Any = None, dtype: Any = None) -> Array:
    powers = real(primitive("exp"), _shifted(input, dim, dtype))
    return real(lambda power, sum: power * (1 / sum), powers, _beside("sum", powers, dim))


@implements("log_softmax special.log_softmax")
def log_softmax(input: Array, dim: Any = None, dtype: Any = None) -> Array:
    shifted = _shifted(input, dim, dtype)
    return real(lambda x, sum: x - apply("log", sum), shifted, _beside("sum", real(primitive("exp"), shifted), dim))


@implements("logsumexp special.logsumexp")
def logsumexp(input: Array, dim: Any, keepdim: bool = False) -> Array:
    def finite(top: Node) -> Node:
        return apply("detach", where(equal(apply("abs", top), math.inf), 0, top))

    input = cast(input, as_real(input.dtype))
    powers = real(lambda x, top: apply("exp", x - finite(top)), input, _beside("shift", input, dim))
    sums, tops = total(powers, dim, keepdim), _over("shift", input, dim, keepdim)
    return real(lambda sum, top: apply("log", sum) + finite(top), sums, tops)


def _trailing(input: Array, normalized_shape: Any) -> list[int]:
    sizes = tuple(map(size_of, normalized_shape))
    if REST in sizes or input.shape[len(input.shape) - len(sizes) :] != sizes:
        raise Unsupported(f"a tensor of shape {shape_text(input.shape)} does not end in {shape_text(sizes)}")
    return list(range(-len(sizes), 0))


def _scaled(x: Array, dims: list[int], eps: Any, weight: Array | None) -> Array:
    result = mul(x, power(real(operator.add, mean(mul(x, x), dims, True), eps), -0.5))
    return result if weight is None else mul(result, weight)


@implements("F.layer_norm")
def layer_norm(input: Array, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Array:
    dims = _trailing(input, normalized_shape)
    result = _scaled(sub(input, mean(input, dims, True)), dims, eps, weight)
    return result if bias is None else real(operator.add, result, bias)


@implements("rms_norm")
def rms_norm(input: Array, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Array:
    return _scaled(
        input, _trailing(input, normalized_shape), torch.finfo(input.dtype).eps if eps is None else eps, weight
    )

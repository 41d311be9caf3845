"""Products, as a broadcast multiplication and a sum. The scheduler finds those that are matrix products."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch

from fusedops.fusing.arrays import Array, broadcast_shape, pointwise, promoted, rearranged, reduced
from fusedops.fusing.context import Unsupported
from fusedops.fusing.functions.elementwise import add, cast, mul, numeric
from fusedops.fusing.functions.reductions import total
from fusedops.fusing.functions.table import implements
from fusedops.fusing.functions.views import transpose, unsqueeze
from fusedops.fusing.sizes import ONE, REST, Size, shape_text


@implements("matmul mm bmm mv dot __matmul__")
def matmul(input: Array, other: Array) -> Array:
    depth = -2 if len(other.shape) > 1 else -1
    if input.shape[input.dim(-1)] != other.shape[other.dim(depth)] or "bool" in (input.kind, other.kind):
        raise Unsupported(f"cannot multiply the shapes {shape_text(input.shape)} and {shape_text(other.shape)}")
    if len(other.shape) > 2 and len(input.shape) > 1:
        input.dim(-2)  # it must not be a part of `...`
        other = unsqueeze(other, -3)
    terms = mul(unsqueeze(input, -1) if depth == -2 else input, other)
    return total(terms, depth, dtype=terms.dtype)


implements("__rmatmul__")(lambda input, other: matmul(other, input))


@implements("F.linear")
def linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    product = matmul(input, transpose(weight, -1, -2) if len(weight.shape) > 1 else weight)
    return product if bias is None else add(product, bias)


implements("addmm baddbmm addmv")(lambda input, a, b: add(input, matmul(a, b)))


def _labels(term: str, x: Array) -> list[str | int]:
    """A dimension under the term's `...` is labelled by its distance from the last of those."""
    before, gap, after = term.partition("...")
    count = len(x.shape) - len(before) - len(after)
    labels: list[str | int] = [*before, *range(count - 1, -1, -1), *after]
    if count < 0 or (count and not gap) or (REST in x.shape and isinstance(labels[x.shape.index(REST)], str)):
        raise Unsupported(f"einsum's {term!r} does not fit a tensor of shape {shape_text(x.shape)}")
    if len(set(labels)) < len(labels):
        raise Unsupported(f"fuse takes no diagonals, as in einsum's {term!r}: multiply by torch.eye")
    return labels


def _aligned(x: Array, labels: Sequence[str | int], order: Sequence[str | int]) -> Array:
    return rearranged(x, [labels.index(label) if label in labels else None for label in order])


@implements("einsum")
def einsum(equation: str, *operands: Any) -> Array:
    arrays: list[Array] = list(operands[0] if isinstance(operands[0], list | tuple) else operands)
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(arrays) or not all(
        re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", each) for each in (*terms, right)
    ):
        raise Unsupported(f"einsum cannot apply {equation!r} to {len(arrays)} tensors")
    labelled = [(x, _labels(term, x)) for term, x in zip(terms, arrays, strict=True)]
    gaps = broadcast_shape(
        [[size for size, each in zip(x.shape, own, strict=True) if isinstance(each, int)] for x, own in labelled]
    )
    sizes: dict[str | int, Size] = dict(enumerate(reversed(gaps)))
    for letter in sorted(set(left) - set(".,")):
        (sizes[letter],) = broadcast_shape([[x.shape[own.index(letter)]] for x, own in labelled if letter in own])
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    before, gap, after = right.partition("...")
    wanted: list[str | int] = [*before, *range(len(gaps) - 1 if gap else -1, -1, -1), *after]
    if len(set(wanted)) < len(wanted) or not set(wanted) <= sizes.keys():
        raise Unsupported(f"einsum's result {right!r} repeats a letter, or has one that no operand has")

    # From left to right, summing each label as soon as no later operand has it.
    (result, labels), *others = labelled
    for at, (x, own) in enumerate(others or [(None, [])]):
        order = list(dict.fromkeys([*labels, *own]))
        if x is not None:
            factors = [_aligned(result, labels, order), _aligned(x, own, order)]
            shape = tuple(
                ONE if a == b == ONE else sizes[label]
                for label, a, b in zip(order, *(each.shape for each in factors), strict=True)
            )
            result = pointwise(operator.mul, factors, promoted(result, x), shape=shape)
        labels = [label for label in order if label in wanted or any(label in later for _, later in others[at + 1 :])]
        summed = [dim for dim, label in enumerate(order) if label not in labels]
        if summed and result.kind != "real" and not others:
            result = cast(result, torch.int64)  # as in torch.sum
        result = reduced("sum", result, summed, False)
    return numeric(lambda x: x, _aligned(result, labels, wanted))  # which wraps a narrow integer


implements("outer")(lambda input, vec2: einsum("i,j->ij", input, vec2))

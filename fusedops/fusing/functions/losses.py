"""torch.nn.functional's losses and distances."""

import functools
from typing import Any

import torch

from fusedops.fusing.arrays import Array, pointwise
from fusedops.fusing.checks import require_all
from fusedops.fusing.context import Unsupported
from fusedops.fusing.functions.activations import log_sigmoid_of
from fusedops.fusing.functions.elementwise import (
    absolute,
    add,
    clamp,
    div,
    mul,
    real,
    rounded,
    sloped,
    sub,
    with_slopes,
    xlogy_of,
)
from fusedops.fusing.functions.reductions import mean, total, vector_norm
from fusedops.fusing.functions.table import implements
from fusedops.fusing.functions.views import broadcast_tensors, size, unsqueeze
from fusedops.fusing.graph import Node, apply, equal, where
from fusedops.fusing.numbers import require_that
from fusedops.fusing.primitives import sign

_LEAST_VARIANCE = 9.999999960041972e-13  # torch's: 1e-12 in float32


def _reduced(losses: Array, reduction: str, weight: Array | None = None) -> Array:
    if reduction not in ("none", "mean", "sum"):
        raise Unsupported(f'the reduction must be "none", "mean" or "sum", got {reduction!r}')
    losses = losses if weight is None else mul(losses, weight)
    return losses if reduction == "none" else mean(losses) if reduction == "mean" else total(losses)


@implements("F.mse_loss")
def mse_loss(input: Array, target: Array, *, reduction: str = "mean") -> Array:
    return _reduced(real(lambda x: x * x, sub(input, target)), reduction)


@implements("F.l1_loss")
def l1_loss(input: Array, target: Array, *, reduction: str = "mean") -> Array:
    return _reduced(absolute(sub(input, target)), reduction)


@implements("F.huber_loss")
def huber_loss(input: Array, target: Array, reduction: str = "mean", delta: Any = 1.0) -> Array:
    require_that(delta > 0, "huber_loss needs a positive delta")

    def formula(x: Node, limit: Node) -> Node:
        distance = apply("abs", x)
        value = where(distance < limit, x * x * 0.5, limit * (distance - limit * 0.5))
        return sloped(value, x, where(distance > limit, sign(x) * limit, x))

    return _reduced(real(formula, sub(input, target), delta), reduction)


@implements("F.smooth_l1_loss")
def smooth_l1_loss(input: Array, target: Array, *, reduction: str = "mean", beta: Any = 1.0) -> Array:
    require_that(beta >= 0, "smooth_l1_loss needs a beta of at least 0")

    def formula(x: Node, limit: Node) -> Node:
        distance = apply("abs", x)
        value = where(distance < limit, x * x * 0.5 / limit, distance - limit * 0.5)
        return sloped(value, x, where((distance >= limit) | equal(limit, 0), sign(x), x / limit))

    return _reduced(real(formula, sub(input, target), beta), reduction)


@implements("F.binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    input: Array, target: Array, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Array:
    def plain(x: Node, y: Node) -> Node:
        by_target = -log_sigmoid_of(x) + log_sigmoid_of(-x)
        return with_slopes((1 - y) * x - log_sigmoid_of(x), (x, apply("sigmoid", x) - y), (y, by_target))

    def weighted(x: Node, y: Node, positive: Node) -> Node:
        scale = (positive - 1) * y + 1
        by_input = scale * apply("sigmoid", x) - positive * y
        by_target = log_sigmoid_of(-x) - positive * log_sigmoid_of(x)
        slopes = (x, by_input), (y, by_target), (positive, -y * log_sigmoid_of(x))
        return with_slopes((1 - y) * x - scale * log_sigmoid_of(x), *slopes)

    losses = real(plain, input, target) if pos_weight is None else real(weighted, input, target, pos_weight)
    return _reduced(losses, reduction, weight)


@implements("F.binary_cross_entropy")
def binary_cross_entropy(input: Array, target: Array, weight: Any = None, *, reduction: str = "mean") -> Array:
    # A call with any float64 tensor computes in float64, where float32 probabilities can sum to just over 1.
    input, target = (real(functools.partial(rounded, dtype=each.dtype), each) for each in (input, target))
    for name, given in (("input", input), ("target", target)):
        is_valid = pointwise(lambda x: (x >= 0) & (x <= 1), [given], torch.bool, "real")
        require_all(is_valid, f"binary_cross_entropy needs every element of its {name} between 0 and 1")

    def formula(x: Node, y: Node) -> Node:
        log_yes, log_no = apply("log", x), apply("log1p", -x)
        value = (y - 1) * apply("maximum", log_no, -100) - y * apply("maximum", log_yes, -100)
        by_input = (x - y) / apply("maximum", (1 - x) * x, _LEAST_VARIANCE)
        return with_slopes(value, (x, by_input), (y, log_no - log_yes))

    return _reduced(real(formula, input, target), reduction, weight)


@implements("F.kl_div")
def kl_div(input: Array, target: Array, *, reduction: str = "mean", log_target: bool = False) -> Array:
    if log_target:
        losses = real(lambda x, y: apply("exp", y) * (y - x), input, target)
    else:
        losses = real(lambda x, y: xlogy_of(y, y) - y * x, input, target)
    return div(total(losses), size(input, 0)) if reduction == "batchmean" else _reduced(losses, reduction)


@implements("F.cosine_similarity")
def cosine_similarity(x1: Array, x2: Array, dim: int = 1, eps: Any = 1e-8) -> Array:
    def unit(x: Array) -> Array:
        norm = vector_norm(x, 2, dim, True)  # torch raises it to eps unseen by autograd
        return div(x, real(lambda raised, given: apply("grafted", raised, given), clamp(norm, eps), norm))

    return total(mul(*map(unit, broadcast_tensors(x1, x2))), dim)


@implements("F.pairwise_distance")
def pairwise_distance(x1: Array, x2: Array, p: Any = 2.0, eps: Any = 1e-6, keepdim: bool = False) -> Array:
    return vector_norm(add(sub(x1, x2), eps), p, -1, keepdim)


@implements("cdist")
def cdist(x1: Array, x2: Array, p: Any = 2.0, compute_mode: Any = None) -> Array:
    if p not in (1, 2):
        raise Unsupported("fuse has cdist for p = 1 and p = 2: write another with x[:, None] - y")
    return vector_norm(sub(unsqueeze(x1, -2), unsqueeze(x2, -3)), p, -1)

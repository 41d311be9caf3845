"""torch.nn.functional's activations. Where a formula's own derivative would give NaN, the slope is written out."""

import math
from typing import Any

import torch

from fusedops.fusing.arrays import Array
from fusedops.fusing.context import Unsupported
from fusedops.fusing.functions.elementwise import cast, clamp, mul, numeric, primitive, real, sloped
from fusedops.fusing.functions.table import implements
from fusedops.fusing.functions.views import chunk
from fusedops.fusing.graph import Node, apply, constant, where
from fusedops.fusing.numbers import require_that

_SIXTH = 0.1666666716337204  # torch takes float32's, in float64 too
_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _refuse_in_place(inplace: bool) -> None:
    if inplace:
        raise Unsupported("fuse does not support inplace=True: leave it out")


@implements("relu")
def relu(input: Array, inplace: bool = False) -> Array:
    _refuse_in_place(inplace)
    return numeric(lambda x: where(x <= 0, 0, x), input)


@implements("F.leaky_relu")
def leaky_relu(input: Array, negative_slope: Any = 0.01, inplace: bool = False) -> Array:
    _refuse_in_place(inplace)
    return real(lambda x, slope: x * where(x > 0, 1, slope), input, negative_slope)


@implements("F.threshold")
def threshold(input: Array, threshold: Any, value: Any, inplace: bool = False) -> Array:
    _refuse_in_place(inplace)
    if input.kind != "real":
        threshold, value = cast(threshold, input.dtype), cast(value, input.dtype)
    return numeric(lambda x, limit, low: where(x <= limit, low, x), input, threshold, value)


@implements("F.hardtanh")
def hardtanh(input: Array, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Array:
    _refuse_in_place(inplace)
    require_that(min_val <= max_val, "hardtanh needs min_val <= max_val")
    return clamp(input, min_val, max_val, _hardtanh_with_any_bounds)


def _hardtanh_with_any_bounds(x: torch.Tensor, low: float, high: float) -> torch.Tensor:
    return torch.nn.functional.hardtanh(x, min(low, high), max(low, high))


implements("F.relu6")(lambda input, inplace=False: hardtanh(input, 0.0, 6.0, inplace))


def _hardsigmoid(x: Node) -> Node:
    return apply("minimum", apply("maximum", x + 3, 0), 6) / 6


@implements("F.hardsigmoid")
def hardsigmoid(input: Array, inplace: bool = False) -> Array:
    _refuse_in_place(inplace)
    return real(lambda x: apply("grafted", _hardsigmoid(x), where((x > -3) & (x < 3), x * _SIXTH, 0)), input)


@implements("F.hardswish")
def hardswish(input: Array, inplace: bool = False) -> Array:
    _refuse_in_place(inplace)
    return real(lambda x: sloped(x * _hardsigmoid(x), x, where(x <= -3, 0, where(x < 3, x / 3 + 0.5, 1))), input)


def _exponential_linear(x: Node, alpha: Node, scale: Node, input_scale: Node) -> Node:
    value = where(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))
    return sloped(value, x, where(x <= 0, apply("exp", x * input_scale) * (alpha * scale * input_scale), scale))


@implements("F.elu")
def elu(input: Array, alpha: Any = 1.0, inplace: bool = False) -> Array:
    _refuse_in_place(inplace)
    return real(_exponential_linear, input, alpha, 1.0, 1.0)


@implements("celu")
def celu(input: Array, alpha: Any = 1.0, inplace: bool = False) -> Array:
    _refuse_in_place(inplace)
    require_that(alpha != 0, "celu needs an alpha other than 0")
    return real(_exponential_linear, input, alpha, 1.0, 1 / alpha)


@implements("selu")
def selu(input: Array, inplace: bool = False) -> Array:
    _refuse_in_place(inplace)
    return real(_exponential_linear, input, _SELU_ALPHA, _SELU_SCALE, 1.0)


@implements("F.silu")
def silu(input: Array, inplace: bool = False) -> Array:
    def formula(x: Node) -> Node:
        gate = apply("sigmoid", x)
        return sloped(x * gate, x, gate * (x * (1 - gate) + 1))

    _refuse_in_place(inplace)
    return real(formula, input)


@implements("F.mish")
def mish(input: Array, inplace: bool = False) -> Array:
    def formula(x: Node) -> Node:
        gate = apply("tanh", apply("log1p", apply("exp", x)))
        return sloped(x * gate, x, gate + x * apply("sigmoid", x) * (1 - gate * gate))

    _refuse_in_place(inplace)
    return real(formula, input)


def _gelu_by_tanh(x: Node) -> Node:
    return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)


@implements("F.gelu")
def gelu(input: Array, *, approximate: str = "none") -> Array:
    return real({"none": lambda x: x * apply("normal_cdf", x), "tanh": _gelu_by_tanh}[approximate], input)


@implements("F.softplus")
def softplus(input: Array, beta: Any = 1.0, threshold: Any = 20.0) -> Array:
    def formula(x: Node, scale: Node, limit: Node) -> Node:
        curved = apply("log1p", apply("exp", x * scale))
        is_linear = x * scale > limit
        value = where(is_linear, x, curved if scale is constant(1) else curved / scale)
        return sloped(value, x, where(is_linear, 1, apply("sigmoid", x * scale)))

    return real(formula, input, beta, threshold)


def log_sigmoid_of(x: Node) -> Node:
    return sloped(apply("minimum", x, 0) - apply("log1p", apply("exp", -apply("abs", x))), x, apply("sigmoid", -x))


implements("F.logsigmoid")(lambda input: real(log_sigmoid_of, input))
implements("F.softsign")(lambda input: real(lambda x: x / (apply("abs", x) + 1), input))
implements("F.tanhshrink")(lambda input: real(lambda x: x - apply("tanh", x), input))


@implements("F.glu")
def glu(input: Array, dim: int = -1) -> Array:
    value, gate = chunk(input, 2, dim)
    return mul(value, real(primitive("sigmoid"), gate))

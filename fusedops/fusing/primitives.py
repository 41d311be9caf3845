"""The elementwise primitives: for each, its C++, its cost and its derivative.

A derivative takes the result's gradient g, the result y and the arguments, and gives the arguments' gradients. Each is
in the form that torch uses, so that they agree at ties, infinities and NaN.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from fusedops.fusing.graph import Node, apply, constant, equal, where


class Primitive(NamedTuple):
    code: str
    cost: int = 1  # in additions
    derivative: Callable[..., tuple[Node | None, ...]] | None = None


def sign(x: Node) -> Node:
    one = constant(1, x.kind)
    return where(x > 0, one, where(x < 0, -one, 0))


def _flat(g: Node, y: Node, x: Node) -> tuple[Node]:
    return (constant(0),)


def _passed(g: Node, y: Node, x: Node) -> tuple[Node]:
    return (g,)


def _split_at_ties(g: Node, tie: Node, *losers: Node) -> tuple[Node, ...]:
    return tuple(where(loses, 0, where(tie, g * 0.5, g)) for loses in losers)


def _quotient(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    if b.axes < y.axes:  # one division then serves many elements
        return g * (1 / b), -(g * (y * (1 / b)))
    return g / b, -(g * (y / b))


def raised(a: Node, b: Node) -> Node:
    return apply("pow" if b.axes else "pow_by_number", a, b)


def _power(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    by_base = where(equal(b, 0), 0, g * (b * raised(a, b - 1)))
    return by_base, g * where(equal(a, 0) & (b >= 0), 0, y * apply("log", a))


def _angle(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    squares = a * a + b * b
    scale = where(equal(squares, 0), 0, 1 / squares)
    return g * b * scale, -g * a * scale


def _maths(name: str, cost: int, derivative: Callable[..., tuple[Node | None, ...]]) -> Primitive:
    return Primitive(f"Maths<T>::{name}({{0}})", cost, derivative)


def _by_lane(name: str, derivative: Callable[..., tuple[Node | None, ...]] | None, arguments: str = "{0}") -> Primitive:
    return Primitive(f"by_lane([](auto... x) {{{{ return std::{name}(x...); }}}}, {arguments})", 200, derivative)


def _sqrt(x: Node) -> Node:
    return apply("sqrt", x)


PRIMITIVES = {
    "add": Primitive("{0} + {1}", 1, lambda g, y, a, b: (g, g)),
    "sub": Primitive("{0} - {1}", 1, lambda g, y, a, b: (g, -g)),
    "mul": Primitive("{0} * {1}", 1, lambda g, y, a, b: (g * 2 * b, None) if a is b else (g * b, g * a)),
    "div": Primitive("{0} / {1}", 6, _quotient),
    "neg": Primitive("-{0}", 1, lambda g, y, x: (-g,)),
    "maximum": Primitive("maximum({0}, {1})", 2, lambda g, y, a, b: _split_at_ties(g, equal(a, b), a < b, a > b)),
    "minimum": Primitive("minimum({0}, {1})", 2, lambda g, y, a, b: _split_at_ties(g, equal(a, b), a > b, a < b)),
    "where": Primitive("where({0}, {1}, {2})", 1, lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g))),
    "lt": Primitive("{0} < {1}"),
    "le": Primitive("{0} <= {1}"),
    "eq": Primitive("{0} == {1}"),
    "ne": Primitive("{0} != {1}"),
    "and": Primitive("{0} & {1}"),
    "or": Primitive("{0} | {1}"),
    "xor": Primitive("{0} ^ {1}"),
    "floor_divide": Primitive("floor_divide({0}, {1})", 200),
    "to_int": Primitive("to_ints<T>({0})", 2),
    "to_real": Primitive("from_ints<Reals<T>>({0})", 2),
    "to_float32": Primitive("rounded<float>({0})", 2, _passed),
    "to_float16": Primitive("rounded<fusedops::Float16>({0})", 2, _passed),
    "to_bfloat16": Primitive("rounded<fusedops::BFloat16>({0})", 6, _passed),
    "abs": _maths("abs", 1, lambda g, y, x: (g * sign(x),)),
    "floor": _maths("floor", 6, _flat),
    "round": _maths("round", 4, _flat),
    "sqrt": _maths("sqrt", 8, lambda g, y, x: (g / (y * 2),)),
    "exp": Primitive("exponential({0})", 14, lambda g, y, x: (g * y,)),
    "expm1": _maths("expm1", 40, lambda g, y, x: (g * (y + 1),)),
    "log": Primitive("logarithm({0})", 24, lambda g, y, x: (g / x,)),
    "log2": Primitive("logarithm<2>({0})", 24, lambda g, y, x: (g / (x * math.log(2)),)),
    "log10": Primitive("logarithm<10>({0})", 24, lambda g, y, x: (g / (x * math.log(10)),)),
    "log1p": Primitive("log_of_one_plus({0})", 34, lambda g, y, x: (g / (x + 1),)),
    "sin": _maths("sin", 30, lambda g, y, x: (g * apply("cos", x),)),
    "cos": _maths("cos", 30, lambda g, y, x: (g * -apply("sin", x),)),
    "tanh": _maths("tanh", 24, lambda g, y, x: (g * (1 - y * y),)),
    "sigmoid": _maths("sigmoid", 22, lambda g, y, x: (g * (1 - y) * y,)),
    "erf": _maths("erf", 30, lambda g, y, x: (apply("exp", -(x * x)) * (2 / math.sqrt(math.pi)) * g,)),
    "normal_cdf": _maths("normal_cdf", 34, lambda g, y, x: (g * apply("normal_pdf", x),)),
    "normal_pdf": _maths("normal_pdf", 18, lambda g, y, x: (g * -(x * y),)),
    "pow": Primitive("Maths<T>::pow({0}, {1})", 80, _power),
    # An attribute is usually 2, and then 1 in the derivative. Every lane holds it.
    "pow_by_number": Primitive("{1}[0] == 2 ? {0} * {0} : {1}[0] == 1 ? {0} : Maths<T>::pow({0}, {1})", 80, _power),
    "tan": _by_lane("tan", lambda g, y, x: (g * (y * y + 1),)),
    "asin": _by_lane("asin", lambda g, y, x: (g / _sqrt(1 - x * x),)),
    "acos": _by_lane("acos", lambda g, y, x: (-g / _sqrt(1 - x * x),)),
    "atan": _by_lane("atan", lambda g, y, x: (g / (x * x + 1),)),
    "sinh": _by_lane("sinh", lambda g, y, x: (g * apply("cosh", x),)),
    "cosh": _by_lane("cosh", lambda g, y, x: (g * apply("sinh", x),)),
    "asinh": _by_lane("asinh", lambda g, y, x: (g / _sqrt(x * x + 1),)),
    "acosh": _by_lane("acosh", lambda g, y, x: (g / _sqrt(x * x - 1),)),
    "atanh": _by_lane("atanh", lambda g, y, x: (g / (1 - x * x),)),
    "atan2": _by_lane("atan2", _angle, "{0}, {1}"),
    "fmod": _by_lane("fmod", None, "{0}, {1}"),
    # These equal their first argument, and only steer its gradient g:
    #   detach(value)            drops g
    #   flat(value, x)           gives x zeros
    #   sloped(value, x, slope)  gives x the product g * slope
    #   grafted(value, other)    gives g to `other`
    "detach": Primitive("{0}", 0),
    "flat": Primitive("{0}", 0, lambda g, y, value, x: (None, constant(0))),
    "sloped": Primitive("{0}", 0, lambda g, y, value, x, slope: (None, g * slope, None)),
    "grafted": Primitive("{0}", 0, lambda g, y, value, other: (None, g)),
}
STEERING = ("detach", "flat", "sloped", "grafted")

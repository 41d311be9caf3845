"""Arithmetic, comparisons, casts and torch's usual functions."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from fusedops.fusing import primitives
from fusedops.fusing.arrays import Array, Value, as_real, kind_of_dtype, pointwise, promoted
from fusedops.fusing.checks import require_all
from fusedops.fusing.context import Unsupported, current
from fusedops.fusing.functions.table import implements
from fusedops.fusing.graph import Kind, Node, added, apply, constant, equal, is_nan, where
from fusedops.fusing.numbers import Number, kind_of

Formula = Callable[..., Node]


def real(function: Formula, *values: Value) -> Array:
    """Integers become reals."""
    return pointwise(function, values, as_real(promoted(*values)))


def numeric(function: Formula, *values: Value) -> Array:
    """Integers stay integers."""
    dtype = promoted(*values)
    return pointwise(function, values, dtype, _arithmetic_kind(dtype))


def _arithmetic_kind(dtype: torch.dtype) -> Kind:
    """Truths count as 0 and 1."""
    return "real" if dtype.is_floating_point else "int"


def primitive(name: str) -> Formula:
    return functools.partial(apply, name)


def sloped(value: Node, x: Node, slope: Node) -> Node:
    """`value`, whose derivative by x is `slope`."""
    return apply("sloped", value, x, slope)


def with_slopes(value: Node, *slopes: tuple[Node, Node]) -> Node:
    """`value`, with a derivative for each pair (x, slope)."""
    return apply("grafted", value, added(sloped(x, x, slope) for x, slope in slopes))


def _define_real(names: str, function: Formula) -> None:
    implements(names)(lambda input: real(function, input))


def _define_rounding(names: str, function: Formula) -> None:
    implements(names)(lambda input: numeric(lambda x: function(x) if x.kind == "real" else x, input))


def _define_binary(names: str, function: Callable[[Value, Value], Array], reflected: str | None = None) -> None:
    implements(names)(lambda input, other: function(input, other))
    if reflected:
        implements(reflected)(lambda input, other: function(other, input))


def _define_comparison(names: str, function: Formula) -> None:
    def compare(a: Value, b: Value) -> Array:
        """A kernel may compute in a wider type than the tensors have, so both sides are rounded to theirs."""
        dtype = promoted(a, b)
        operands = cast(a, dtype), cast(b, dtype)
        return pointwise(
            lambda x, y: function(rounded(x, dtype), rounded(y, dtype)), operands, torch.bool, _arithmetic_kind(dtype)
        )

    _define_binary(names, compare)


def _define_logic(name: str) -> None:
    def bitwise(a: Value, b: Value) -> Array:
        if (dtype := promoted(a, b)).is_floating_point:
            raise Unsupported(f"bitwise_{name} takes integers or truths")
        return pointwise(primitive(name), (a, b), dtype)

    _define_binary(f"bitwise_{name} __{name}__", bitwise, f"__r{name}__")
    _define_binary(f"logical_{name}", lambda a, b: pointwise(primitive(name), (a, b), torch.bool))


def _rsqrt(x: Node) -> Node:
    y = 1 / apply("sqrt", x)
    return sloped(y, x, y * y * y * -0.5)


def _reciprocal(x: Node) -> Node:
    return sloped(1 / x, x, -((1 / x) * (1 / x)))


def _truncated(x: Node) -> Node:
    return where(x < 0, -apply("floor", -x), apply("floor", x))


for _name in ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "tanh", "sinh", "cosh"):
    _define_real(_name, primitive(_name))
for _name in ("expm1", "log1p", "erf"):
    _define_real(f"{_name} special.{_name}", primitive(_name))
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _define_real(f"a{_name} arc{_name}", primitive(f"a{_name}"))
_define_real("sigmoid special.expit", primitive("sigmoid"))
_define_real("special.ndtr", primitive("normal_cdf"))
_define_real("erfc special.erfc", lambda x: apply("normal_cdf", x * -math.sqrt(2)) * 2)
_define_real("exp2 special.exp2", lambda x: apply("pow", 2, x))
_define_real("rsqrt", _rsqrt)
_define_real("reciprocal", _reciprocal)
_define_real("frac", lambda x: x - apply("detach", _truncated(x)))
_define_rounding("floor", primitive("floor"))
_define_rounding("ceil", lambda x: -apply("floor", -x))
_define_rounding("round", primitive("round"))
_define_rounding("trunc fix", _truncated)
_define_comparison("lt less __lt__", operator.lt)
_define_comparison("le less_equal __le__", operator.le)
_define_comparison("gt greater __gt__", operator.gt)
_define_comparison("ge greater_equal __ge__", operator.ge)
_define_comparison("eq __eq__", equal)
_define_comparison("ne not_equal __ne__", primitive("ne"))
for _name in ("and", "or", "xor"):
    _define_logic(_name)


@implements("add __add__ __radd__")
def add(input: Value, other: Value, *, alpha: Any = 1) -> Array:
    return numeric(operator.add, input, other if repr(alpha) == "1" else mul(other, alpha))


@implements("sub subtract __sub__")
def sub(input: Value, other: Value, *, alpha: Any = 1) -> Array:
    if any(isinstance(each, Array) and each.kind == "bool" for each in (input, other)):
        raise Unsupported("torch does not subtract truths: write ~mask, or cast them")
    return numeric(operator.sub, input, other if repr(alpha) == "1" else mul(other, alpha))


@implements("mul multiply __mul__ __rmul__")
def mul(input: Value, other: Value) -> Array:
    return numeric(operator.mul, input, other)


@implements("div divide true_divide __truediv__")
def div(input: Value, other: Value, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return real(operator.truediv, input, other)
    return _dividing({"floor": _floor_quotient, "trunc": _truncated_quotient}[rounding_mode], input, other)


def _dividing(function: Formula, a: Value, b: Value) -> Array:
    if not (promoted(a, b).is_floating_point or (isinstance(b, int) and b)):
        is_valid = pointwise(lambda _, divisor: apply("ne", divisor, 0), (a, b), torch.bool, "int")
        require_all(is_valid, "an integer is divided by zero")
    return numeric(function, a, b)


def _floor_quotient(a: Node, b: Node) -> Node:
    if a.kind == "int":
        return apply("floor_divide", a, b)
    rest = apply("fmod", a, b)
    quotient = apply("round", (a - rest) / b) - where(_crosses_zero(rest, b), constant(1), 0)
    return apply("flat", where(equal(b, 0), a / b, quotient), a + b)


def _crosses_zero(rest: Node, b: Node) -> Node:
    """Whether C's remainder has the other sign than Python's, which follows the divisor."""
    return apply("ne", rest, 0) & apply("xor", rest < 0, b < 0)


def _truncated_quotient(a: Node, b: Node) -> Node:
    if a.kind == "real":
        return apply("flat", _truncated(a / b), a + b)
    quotient = apply("floor_divide", a, b)
    return where((quotient < 0) & apply("ne", quotient * b, a), quotient + 1, quotient)


def _remainder(a: Node, b: Node) -> Node:
    if a.kind == "int":
        return a - apply("floor_divide", a, b) * b
    rest = apply("fmod", a, b)
    return apply("grafted", where(_crosses_zero(rest, b), rest + b, rest), a + sloped(b, b, -_floor_quotient(a, b)))


def _fmod(a: Node, b: Node) -> Node:
    if a.kind == "int":
        return a - _truncated_quotient(a, b) * b
    return apply("grafted", apply("fmod", a, b), a + sloped(b, b, -_truncated_quotient(a, b)))


@implements("pow __pow__")
def power(input: Value, exponent: Value) -> Array:
    if not promoted(input, exponent).is_floating_point:
        if not (isinstance(exponent, int) and 0 <= exponent < 64):
            raise Unsupported("an integer's power needs a fixed exponent from 0 to 63: cast the base to a real")
        return numeric(lambda x: functools.reduce(operator.mul, [x] * exponent, constant(1, "int")), input)
    if isinstance(exponent, int | float) and exponent in _POWERS:
        return pointwise(_POWERS[exponent], [input], promoted(input, exponent))
    return real(primitives.raised, input, exponent)


_POWERS: dict[float, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: sloped(x * x * x, x, x * x * 3),
    4: lambda x: sloped((x * x) * (x * x), x, x * x * x * 4),
    0.5: primitive("sqrt"),
    -0.5: _rsqrt,
    -1: _reciprocal,
    -2: lambda x: sloped(1 / (x * x), x, -2 / (x * x * x)),
}


def _logaddexp(a: Node, b: Node) -> Node:
    top = apply("maximum", a, b)
    value = where(equal(a, b), a + math.log(2), top + apply("log1p", apply("exp", -apply("abs", a - b))))
    return sloped(value, a, apply("sigmoid", a - b)) + sloped(constant(0), b, apply("sigmoid", b - a))


def xlogy_of(a: Node, b: Node) -> Node:
    value = where(equal(a, 0) & equal(b, b), 0, a * apply("log", b))
    return sloped(value, a, where(equal(a, 0) & (b <= 0), 0, apply("log", b))) + sloped(constant(0), b, a / b)


_define_binary("rsub __rsub__", lambda a, b: sub(b, a))
_define_binary("__rtruediv__", lambda a, b: div(b, a))
_define_binary("__rpow__", lambda a, b: power(b, a))
_define_binary("floor_divide __floordiv__", functools.partial(_dividing, _floor_quotient), "__rfloordiv__")
_define_binary("remainder __mod__", functools.partial(_dividing, _remainder), "__rmod__")
_define_binary("fmod", functools.partial(_dividing, _fmod))
_define_binary("maximum", functools.partial(numeric, primitive("maximum")))
_define_binary("minimum", functools.partial(numeric, primitive("minimum")))
_define_binary("atan2 arctan2", functools.partial(real, primitive("atan2")))
_define_binary("logaddexp", functools.partial(real, _logaddexp))
_define_binary("xlogy special.xlogy", functools.partial(real, xlogy_of))
implements("neg negative __neg__")(lambda input: numeric(operator.neg, input))
implements("square")(lambda input: numeric(lambda x: x * x, input))
implements("isnan")(lambda input: pointwise(is_nan, [input], torch.bool, "real"))
implements("isinf")(lambda input: pointwise(lambda x: equal(apply("abs", x), math.inf), [input], torch.bool, "real"))
implements("isfinite")(lambda input: pointwise(lambda x: apply("abs", x) < math.inf, [input], torch.bool, "real"))
implements("logical_not")(lambda input: pointwise(lambda x: apply("xor", x, 1), [input], torch.bool))


@implements("abs absolute __abs__")
def absolute(input: Array) -> Array:
    return numeric(lambda x: apply("abs", x) if x.kind == "real" else where(x < 0, -x, x), input)


@implements("sign sgn")
def sign(input: Array) -> Array:
    # As in torch, the gradient is zeros, and not absent.
    return numeric(lambda x: apply("flat", primitives.sign(x), x) if x.kind == "real" else primitives.sign(x), input)


@implements("bitwise_not __invert__")
def invert(input: Array) -> Array:
    if input.kind == "real":
        raise Unsupported("~ takes integers or truths")
    return pointwise(lambda x: apply("xor", x, 1 if x.kind == "bool" else -1), [input], input.dtype)


@implements("detach")
def detach(input: Array) -> Array:
    return pointwise(primitive("detach"), [input], input.dtype)


@implements("clone contiguous positive __pos__")
def clone(input: Array, *, memory_format: Any = None) -> Array:
    return input


@implements("torch.where")
def select(condition: Array, input: Value, other: Value) -> Array:
    if not (isinstance(condition, Array) and condition.kind == "bool"):
        raise Unsupported("a condition must be a tensor of truths, such as x > 0")
    dtype = promoted(input, other)
    return pointwise(where, (condition, input, other), dtype, ("bool", *[kind_of_dtype(dtype)] * 2))


implements("Tensor.where")(lambda input, condition, other: select(condition, input, other))
implements("masked_fill")(lambda input, mask, value: select(mask, cast(value, input.dtype), input))
implements("addcmul")(lambda input, tensor1, tensor2, *, value=1: add(input, mul(mul(tensor1, value), tensor2)))
implements("addcdiv")(lambda input, tensor1, tensor2, *, value=1: add(input, div(mul(tensor1, value), tensor2)))


@implements("lerp")
def lerp(input: Array, end: Array, weight: Value) -> Array:
    def formula(a: Node, b: Node, w: Node) -> Node:
        value = where(apply("abs", w) < 0.5, a + w * (b - a), b - (b - a) * (1 - w))
        return with_slopes(value, (a, 1 - w), (b, w), (w, b - a))

    return real(formula, input, end, weight)


@implements("nan_to_num")
def nan_to_num(input: Array, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Array:
    if input.kind != "real":
        return input
    limits = torch.finfo(input.dtype)
    values = [
        default if given is None else given for given, default in ((nan, 0), (posinf, limits.max), (neginf, limits.min))
    ]

    def formula(x: Node, for_nan: Node, high: Node, low: Node) -> Node:
        value = where(is_nan(x), for_nan, where(equal(x, math.inf), high, where(equal(x, -math.inf), low, x)))
        return sloped(value, x, where(apply("abs", x) < math.inf, constant(1), 0))

    return real(formula, input, *values)


@implements("clamp clip")
def clamp(input: Array, min: Value | None = None, max: Value | None = None, like: Any = torch.clamp) -> Array:
    """Releases of torch differ in the gradient on a bound and at NaN, so the slopes are measured on `like` itself.

    There is one table of slopes for each order of the bounds: low < high, low == high and low > high. Its columns are
    x below the bounds, on the first, between them, on the second, above them, and NaN.
    """
    bounds = {name: bound for name, bound in (("low", min), ("high", max)) if bound is not None}
    if not bounds:
        raise Unsupported("clamp needs min or max")
    are_tensors = any(isinstance(bound, Array) for bound in bounds.values())
    arrangements = [(0.0, 1.0), (0.0, 0.0), (1.0, 0.0)] if len(bounds) == 2 else [(0.0,)]
    points = (-1.0, 0.0, 0.5, 1.0, 2.0, math.nan)
    slopes = [_slopes(like, tuple(bounds), each, points, are_tensors) for each in arrangements]
    current().calls.append(repr(slopes))

    def formula(x: Node, *limits: Node) -> Node:
        value = x
        for name, limit in zip(bounds, limits, strict=True):
            value = apply("maximum" if name == "low" else "minimum", value, limit)
        if x.kind != "real":
            return value
        low, high = limits[0], limits[-1]

        def slope(operand: int) -> Node:
            cases = []
            for table, (first, last) in zip(slopes, [(low, high), (low, low), (high, low)], strict=False):
                below, at_first, inside, at_last, above, nan = (constant(each) for each in table[operand])
                if first is not last:
                    above = _either(x < last, inside, _either(equal(x, last), at_last, above))
                ordered = _either(x < first, below, _either(equal(x, first), at_first, above))
                cases.append(_either(is_nan(value), nan, ordered))
            if len(cases) == 1 or (isinstance(min, int | float) and isinstance(max, int | float) and min < max):
                return cases[0]
            return _either(low < high, cases[0], _either(equal(low, high), cases[1], cases[2]))

        operands = [x, *limits][: len(slopes[0])]
        routes = [where(equal(slope(at), 0), 0, sloped(each, each, slope(at))) for at, each in enumerate(operands)]
        return apply("grafted", value, added(routes))

    return numeric(formula, input, *bounds.values())


def _either(condition: Node, a: Node, b: Node) -> Node:
    return a if a is b else where(condition, a, b)


@functools.cache
def _slopes(
    function: Any, names: tuple[str, ...], bounds: tuple[float, ...], points: tuple[float, ...], are_tensors: bool
) -> list[list[float]]:
    """By x and by each bound that is a tensor, at each point."""
    with torch.enable_grad(), torch.device("cpu"):
        leaves = [torch.tensor(points, requires_grad=True)]
        leaves += [torch.full((len(points),), bound, requires_grad=True) for bound in bounds if are_tensors]
        given = dict(zip(names, leaves[1:] or bounds, strict=True))
        total = function(leaves[0], given.get("low"), given.get("high")).sum()
        return [gradient.tolist() for gradient in torch.autograd.grad(total, leaves)]


implements("clamp_min")(lambda input, min: clamp(input, min))
implements("clamp_max")(lambda input, max: clamp(input, None, max))


def cast(input: Value, dtype: torch.dtype) -> Array:
    if isinstance(input, Array) and dtype == input.dtype:
        return input
    if isinstance(input, Array | Number):
        is_exact = input.kind == "bool"
        return pointwise(lambda x: x if is_exact else rounded(x, dtype), [input], dtype)
    if kind_of(input) != "bool" and dtype.is_floating_point:
        input = torch.tensor(float(input), dtype=torch.float64, device="cpu").to(dtype).item()
    return pointwise(lambda x: x, [input], dtype)


def rounded(x: Node, dtype: torch.dtype) -> Node:
    name = f"to_{str(dtype).removeprefix('torch.')}"
    return apply(name, x) if name in primitives.PRIMITIVES and x.op != name else x


def for_accumulating(input: Array, dtype: torch.dtype | None = None) -> Array:
    """In the dtype of a sum or a product, which for integers and truths is int64."""
    return cast(input, dtype or (input.dtype if input.kind == "real" else torch.int64))


@implements("Tensor.to Tensor.type Tensor.type_as")
def to(input: Array, *targets: Any, dtype: Any = None, other: Any = None, device: Any = None, **_: Any) -> Array:
    for target in (*targets, dtype, other):
        if isinstance(target, Array | torch.dtype):
            return cast(input, target.dtype if isinstance(target, Array) else target)
        if not isinstance(target, torch.device | bool | None):
            raise Unsupported(f"cannot convert a tensor to {target!r}: give a torch.dtype")
    return input


def _define_cast(name: str, dtype: torch.dtype) -> None:
    implements(f"Tensor.{name}")(lambda input: cast(input, dtype))


for _name in ("float", "double", "half", "bfloat16", "long", "int", "short", "bool"):
    _define_cast(_name, getattr(torch, _name))

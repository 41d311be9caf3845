"""Sizes and attributes as the traced function sees them: numbers that are known only at a call."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from fusedops.fusing.context import Condition, Evaluator, Unsupported, current, is_called_by_user, require_at_call
from fusedops.fusing.graph import Kind, Node, apply, constant, node
from fusedops.fusing.sizes import REST, Size, fixed, named


class Number(torch.SymInt):
    """A size, an attribute or an expression of them. torch's functions take a SymInt wherever they take a number.

    `text` goes into the op's digest, and so may never change. `code` is the C++, a double or an int64_t.
    """

    def __init__(self, text: str, kind: Kind, value_for: Evaluator, size: Size | None = None, code: str = "") -> None:
        self.text, self.kind, self.size, self.code = text, kind, size, code or text
        self.value_for = value_for
        self.may_be_int = False  # as 2 ** n is in Python, unless n is negative

    def __repr__(self) -> str:
        return self.text if self.size is None else str(self.size)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The user's isinstance(eps, float) must hold, as it does when the function really runs."""
        return self.python_type if is_called_by_user(sys._getframe(1)) else Number

    @property
    def python_type(self) -> type:
        return {"real": float, "int": int, "bool": bool}[self.kind]

    __hash__ = None  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise Unsupported(
            "Python cannot branch on a size or a numeric attribute, since one kernel serves them all. "
            "Use torch.where, or an attribute of type bool"
        )

    def _has_no_value(self, *_: Any) -> NoReturn:
        raise Unsupported(
            "a size or a numeric attribute has no value while the function is traced. Use operators, as in n ** 0.5 "
            "for math.sqrt(n), and fusedops.scan for a loop over a size"
        )

    __int__ = __index__ = __float__ = __round__ = __trunc__ = __floor__ = __ceil__ = _has_no_value
    node = property(_has_no_value)  # which every other method of SymInt reads

    def __neg__(self) -> Any:
        return _arithmetic(operator.mul, -1, self)

    def __abs__(self) -> Any:
        return _derived(abs, "std::abs({0})", self.kind, [self])


class Rest:
    """The dimensions that `...` stands for, in a shape."""

    def __repr__(self) -> str:
        return "..."


class Shape(tuple[Any, ...]):
    """A torch.Size whose items may be Numbers."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size if is_called_by_user(sys._getframe(1)) else type(self)


class OpenShape(Shape):
    """A shape with a `...`, whose length is unknown."""

    def __len__(self) -> int:
        raise TypeError("a shape with `...` has no fixed length")

    def __getitem__(self, key: Any) -> Any:
        sizes = list(self)
        at = next(position for position, size in enumerate(sizes) if isinstance(size, Rest))
        if not isinstance(key, slice):
            is_clear = at - len(sizes) < key < at
        else:
            is_clear = key.step is None and all(at - len(sizes) < end <= at for end in (key.start or 0, key.stop or 0))
        if not is_clear:
            raise Unsupported(f"{key} reaches into the `...` of the shape {sizes}: count from the other end")
        return _shape(sizes[key]) if isinstance(key, slice) else sizes[key]


def _shape(sizes: list[Any]) -> tuple[Any, ...]:
    return (OpenShape if any(isinstance(size, Rest) for size in sizes) else Shape)(sizes)


Scalar = Number | float
_REST = Rest()


def number_of(size: Size) -> Any:
    if size == REST:
        current().uses_rest_size = True
    return Number(size.cpp, "int", size.value_for, size) if size.terms else size.constant


def shape_of(sizes: tuple[Size, ...]) -> tuple[Any, ...]:
    return _shape([_REST if size == REST else number_of(size) for size in sizes])


def size_of(value: Any) -> Size:
    if isinstance(value, Rest):
        return REST
    if isinstance(value, int) and not isinstance(value, bool):
        return fixed(value)
    if isinstance(value, Number) and value.size is not None:
        for name in sorted(dict(value.size.terms).keys() & current().attributes):
            require_at_call(named(name), "a size or an index")
        return value.size
    raise Unsupported(
        "a size or an index must be an integer, or a sum of multiples of the declared sizes. "
        "To halve a dimension, declare it as 2*D"
    )


def kind_of(value: Scalar) -> Kind:
    if isinstance(value, Number):
        return value.kind
    if not isinstance(value, int | float):
        raise Unsupported(f"expected a tensor or a real number, got {type(value).__name__}")
    return "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "real"


def scalar(value: Scalar, kind: Kind) -> Node:
    if not isinstance(value, Number):
        if kind_of(value) == "int" and kind == "int" and not -(2**63) <= value < 2**63:
            raise Unsupported(f"{value} does not fit in int64")
        return constant(bool(value) if kind == "bool" else value, kind)
    if kind == "bool":
        return apply("ne", scalar(value, "real"), 0)
    return node("scalar", (), value.code, kind)


def require_that(truth: Any, message: str) -> None:
    """`truth` is a comparison of plain numbers, or of Numbers, which each call then checks."""
    if isinstance(truth, Number):
        current().conditions.setdefault(truth.code, Condition(truth.value_for, message))
    elif not truth:
        raise Unsupported(message)


def _as_number(value: Scalar) -> Number:
    kind = kind_of(value)
    return value if isinstance(value, Number) else Number(constant(value, kind).data, kind, lambda _: value)


def _derived(
    function: Callable[..., Any],
    template: str,
    kind: Kind,
    operands: Sequence[Scalar],
    code: str = "",
    is_whole: bool = True,
) -> Number:
    """`template` and `code` spell `function` in C++. With `is_whole`, it gives an int for ints."""
    numbers = list(map(_as_number, operands))
    evaluators = [each.value_for for each in numbers]
    result = Number(
        template.format(*(each.text for each in numbers)),
        kind,
        lambda names: function(*[evaluate(names) for evaluate in evaluators]),
        code=(code or template).format(*(each.code for each in numbers)),
    )
    result.may_be_int = is_whole and kind == "real" and all(each.kind != "real" or each.may_be_int for each in numbers)
    return result


def _linear(function: Callable[..., Any], a: Size, b: Size) -> Any:
    """The result where it is again a size, or a truth that holds for every call."""
    if function in (operator.add, operator.sub):
        return number_of(function(a, b))
    if function is operator.mul and not (a.terms and b.terms):
        return number_of(a.times(b.constant) if a.terms else b.times(a.constant))
    if (
        function in (operator.floordiv, operator.mod)
        and not b.terms
        and b.constant
        and (whole := a.divided(b.constant))
    ):
        return number_of(whole) if function is operator.floordiv else 0
    if function in _COMPARISONS and not (a - b).terms:
        return function((a - b).constant, 0)
    return None


def _arithmetic(function: Callable[..., Any], a: Any, b: Any) -> Any:
    """With Python's rules: in float64 or int64."""
    if not all(isinstance(each, Number | int | float) for each in (a, b)):
        return NotImplemented
    sizes = [
        each.size if isinstance(each, Number) else fixed(each) if isinstance(each, int) else None for each in (a, b)
    ]
    if sizes[0] and sizes[1] and (result := _linear(function, sizes[0], sizes[1])) is not None:
        return result
    kind: Kind = "real" if "real" in (kind_of(a), kind_of(b)) else "int"
    if function in _COMPARISONS:
        return _derived(function, f"int64_t({{0}} {_COMPARISONS[function]} {{1}})", "bool", (a, b))
    if not current().is_in_call:  # the user's own arithmetic, on which Python would raise
        if function in (operator.truediv, operator.floordiv, operator.mod):
            require_that(b != 0, "a size or an attribute makes Python divide by zero")
        elif function is operator.pow and not (isinstance(b, int | float) and b >= 0):
            require_that((a != 0) + (b >= 0) > 0, "a size or an attribute raises zero to a negative power")
    if function is operator.truediv:
        return _derived(function, "(double({0}) / {1})", "real", (a, b), is_whole=False)
    if function is operator.pow and kind == "int" and isinstance(b, int) and 0 < b <= 8:
        return _derived(function, f"({' * '.join(['{0}'] * b)})", "int", (a, b))
    if function is operator.pow:
        return _derived(function, "std::pow({0}, {1})", "real", (a, b), is_whole=not (isinstance(b, int) and b < 0))
    if function is operator.floordiv and kind == "int":
        return _derived(function, "floor_divide({0}, {1})", kind, (a, b))
    if function is operator.floordiv:
        return _derived(function, "std::floor(double({0}) / {1})", kind, (a, b), "floor_divide_reals({0}, {1})")
    if function is operator.mod:
        return a - a // b * b
    return _derived(function, f"({{0}} {_SIGNS[function]} {{1}})", kind, (a, b))


_SIGNS = {operator.add: "+", operator.sub: "-", operator.mul: "*"}
_COMPARISONS = {
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}


def _define_operator(function: Callable[..., Any]) -> None:
    setattr(Number, f"__{function.__name__}__", lambda a, b: _arithmetic(function, a, b))
    if function not in _COMPARISONS:
        setattr(Number, f"__r{function.__name__}__", lambda b, a: _arithmetic(function, a, b))


for _function in (*_SIGNS, *_COMPARISONS, operator.truediv, operator.floordiv, operator.mod, operator.pow):
    _define_operator(_function)

"""Elementwise arithmetic in a normal form, so that two spellings of one formula compare equal."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

# gelu's constants are written out to ten digits in some models.
_DIGITS = 10
_HIGHEST_EXPANDED_POWER = 4


class Unrecognised(Exception):
    """Says why a method is not a block."""


class Atom(NamedTuple):
    """What is not expanded further: the input, a parameter, or some other function of an expression."""

    kind: str
    argument: "Expression | None" = None
    detail: Hashable = None


_Monomial = frozenset[tuple[Atom, int]]


class Expression:
    """A polynomial in atoms."""

    def __init__(self, terms: Iterable[tuple[_Monomial, float]]) -> None:
        terms = list(terms)
        self.terms = dict(terms)
        # In floating point and to autograd, x - x and 0 * x are not nothing: they pass on NaNs, and have gradients.
        if len(self.terms) < len(terms) or 0 in self.terms.values():
            raise Unrecognised("it has terms that cancel, add up or vanish")
        self._key = frozenset((monomial, f"{value:.{_DIGITS}g}") for monomial, value in self.terms.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __add__(self, other: "Expression | float") -> "Expression":
        return self if other == 0 else Expression((*self.terms.items(), *_expression(other).terms.items()))

    def __sub__(self, other: "Expression | float") -> "Expression":
        return self + other * -1

    def without(self, part: "Expression") -> "Expression":
        return Expression(term for term in self.terms.items() if term not in part.terms.items())

    def __mul__(self, other: "Expression | float") -> "Expression":
        return Expression(
            (frozenset((Counter(dict(left)) + Counter(dict(right))).items()), a * b)
            for left, a in self.terms.items()
            for right, b in _expression(other).terms.items()
        )

    def __pow__(self, exponent: float) -> "Expression":
        if exponent in range(1, _HIGHEST_EXPANDED_POWER + 1):
            return self if exponent == 1 else self * self ** (exponent - 1)
        root = self.as_atom("power")
        if root and root.argument and exponent == -1 and isinstance(root.detail, float):
            return atom("power", root.argument, -root.detail)
        return atom("power", self, float(exponent))

    def constant_term(self) -> float:
        return self.terms.get(frozenset(), 0.0)

    def as_atom(self, kind: str) -> Atom | None:
        """The atom of this kind that the expression consists of, if it does."""
        return next((each for each in self.atoms() if each.kind == kind and self == atom(*each)), None)

    def peel(self, kind: str) -> "tuple[Expression, Any]":
        """The argument and the detail of the atom of this kind that it consists of; or else itself, and None."""
        outer = self.as_atom(kind)
        return (outer.argument, outer.detail) if outer and outer.argument else (self, None)

    def atoms(self) -> Iterator[Atom]:
        return (each for monomial in self.terms for each, _ in monomial)


def _expression(value: Expression | float) -> Expression:
    return value if isinstance(value, Expression) else Expression([(frozenset(), float(value))])


def atom(kind: str, argument: Expression | None = None, detail: Hashable = None) -> Expression:
    return Expression([(frozenset([(Atom(kind, argument, detail), 1)]), 1.0)])


INPUT = atom("input")

ACTIVATIONS = {
    "relu": lambda x: atom("relu", x),
    "silu": lambda x: x * atom("sigmoid", x),
    "gelu": lambda x: x * 0.5 * (atom("erf", x * math.sqrt(0.5)) + 1),
    "gelu_tanh": lambda x: x * 0.5 * (atom("tanh", (x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1),
}


def inverse_rms(x: Expression, epsilon: float) -> Expression:
    return (atom("mean", x**2) + epsilon) ** -0.5

"""Parses shapes such as "[..., 2*N]", and matches their dimensions to sizes."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fusedops.meta.errors import DeclarationError
from fusedops.meta.names import IDENTIFIER

# Postfix: "2*N+1" is (2, "N", "*", 1, "+").
Dim = tuple[int | str, ...]

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}

# Far above any real shape. It bounds the recursion here and in the C++ matcher.
MAX_TOKENS = 256

_TOKEN = re.compile(rf"\.\.\.|//|{IDENTIFIER}|[0-9]+|\S")


@dataclass(frozen=True)
class Shape:
    """`dims` leaves out the ellipsis, which stands before `dims[ellipsis_at]`."""

    text: str
    dims: tuple[Dim, ...]
    ellipsis_at: int | None

    @property
    def names(self) -> list[str]:
        return [name for dim in self.dims for name in names_in(dim)]


def names_in(dim: Dim) -> list[str]:
    return [step for step in dim if isinstance(step, str) and step not in OPERATORS]


def parse_shape(text: str) -> Shape:
    """Parse "[dim, ...]". Anything else raises DeclarationError."""
    return _Parser(text.strip()).shape()


def linear_form(dim: Dim, sizes: Mapping[str, Any]) -> tuple[Any, Any, str | None] | None:
    """`dim` as (offset, slope, name), meaning offset + slope * name, for the one name that `sizes` lacks.

    The name is None if there is no such name. The result is None if `dim` has no such form.
    """
    stack: list[tuple[Any, Any, str | None]] = []
    for step in dim:
        if isinstance(step, int):
            stack.append((step, 0, None))
        elif step not in OPERATORS:
            stack.append((sizes[step], 0, None) if step in sizes else (0, 1, step))
        else:
            (b, b_slope, b_name), (a, a_slope, a_name) = stack.pop(), stack.pop()
            name = a_name or b_name
            if (a_name and b_name) or (name and step == "//"):
                return None
            slope = 0 if not name else a * b_slope + b * a_slope if step == "*" else OPERATORS[step](a_slope, b_slope)
            stack.append((OPERATORS[step](a, b), slope, name))
    return stack[0]


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = _TOKEN.findall(text)[::-1]
        if len(self.tokens) > MAX_TOKENS:
            raise DeclarationError(f"a shape may have at most {MAX_TOKENS} tokens, got {len(self.tokens)}")

    def shape(self) -> Shape:
        dims: list[Dim] = []
        ellipsis_at = None
        self.expect("[")
        while not self.accept("]"):
            if self.accept("..."):
                if ellipsis_at is not None:
                    raise DeclarationError(f"the shape {self.text!r} has more than one `...`")
                ellipsis_at = len(dims)
            else:
                dims.append(self.sum())
            if not self.accept(","):
                self.expect("]")
                break
        if self.tokens:
            raise self.error("nothing after `]`")
        return Shape(self.text, tuple(dims), ellipsis_at)

    def sum(self) -> Dim:
        dim = self.product()
        while sign := self.accept("+", "-"):
            dim = (*dim, *self.product(), sign)
        return dim

    def product(self) -> Dim:
        dim = self.atom()
        while sign := self.accept("*", "//"):
            right = self.atom()
            if sign == "//" and right == (0,):
                raise DeclarationError(f"the shape {self.text!r} divides by zero")
            dim = (*dim, *right, sign)
        return dim

    def atom(self) -> Dim:
        if self.accept("("):
            dim = self.sum()
            self.expect(")")
            return dim
        if self.tokens and re.fullmatch("[0-9]{1,18}", self.tokens[-1]):
            return (int(self.tokens.pop()),)
        if self.tokens and re.fullmatch(IDENTIFIER, self.tokens[-1]):
            return (self.tokens.pop(),)
        raise self.error("a dimension (an integer below 10^18, a name, or + - * // of those)")

    def accept(self, *tokens: str) -> str | None:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in tokens else None

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(f"`{token}`")

    def error(self, expected: str) -> DeclarationError:
        found = repr(self.tokens[-1]) if self.tokens else "the end"
        return DeclarationError(f"in the shape {self.text!r}, expected {expected} but found {found}")

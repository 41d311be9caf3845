"""Sizes as symbols, and the loop variables that run over them."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple


class Size(NamedTuple):
    """A sum of multiples of names, such as 2*D + H - 1."""

    terms: tuple[tuple[str, int], ...] = ()
    constant: int = 0

    def __add__(self, other: "Size") -> "Size":  # type: ignore[override]
        factors = dict(self.terms)
        for name, factor in other.terms:
            factors[name] = factors.get(name, 0) + factor
        return Size(tuple(sorted(term for term in factors.items() if term[1])), self.constant + other.constant)

    def __sub__(self, other: "Size") -> "Size":
        return self + other.times(-1)

    def times(self, multiple: int) -> "Size":
        return Size(
            tuple((name, factor * multiple) for name, factor in self.terms if multiple), self.constant * multiple
        )

    def divided(self, parts: int) -> "Size | None":
        """None unless it divides evenly, whatever the names' values."""
        quotient = Size(tuple((name, factor // parts) for name, factor in self.terms), self.constant // parts)
        return quotient if quotient.times(parts) == self else None

    def can_reach(self, other: "Size") -> bool:
        """Whether it is at least `other`, once the names are large enough."""
        difference = self - other
        return all(factor > 0 for _, factor in difference.terms) if difference.terms else difference.constant >= 0

    def value_for(self, names: Mapping[str, Any]) -> Any:
        return sum(names[name] * factor for name, factor in self.terms) + self.constant

    def spelled(self, prefix: str, rest: str) -> str:
        words = [(rest if name == "..." else prefix + name, factor) for name, factor in self.terms]
        text = ""
        for word, factor in sorted([*words, ("", self.constant)], key=lambda term: term[1] < 0):
            if factor:
                term = f"{abs(factor)}*{word}" if word and abs(factor) > 1 else word or str(abs(factor))
                text += f" - {term}" if factor < 0 else f" + {term}"
        return text[3:] if text.startswith(" +") else f"0{text}"

    @property
    def cpp(self) -> str:
        text = self.spelled("n_", "rest_size")
        return text if text.isidentifier() or text.isdigit() else f"({text})"

    def __str__(self) -> str:
        return self.spelled("", "...")


def named(name: str) -> Size:
    return Size(((name, 1),))


def fixed(size: int) -> Size:
    return Size((), size)


ZERO, ONE = fixed(0), fixed(1)
# All the dimensions that `...` stands for, as one.
REST = named("...")


class Axis(NamedTuple):
    """A loop variable. `copy` tells apart the variables of one size, such as the rows and columns of a square."""

    size: Size
    copy: int

    def __str__(self) -> str:
        return str(self.size) + "'" * self.copy


class Position(NamedTuple):
    """An index into one dimension: offset + axis, or the offset alone."""

    offset: Size
    axis: Axis | None


Index = tuple[Position, ...]
FIRST = Position(ZERO, None)


def axes_of(index: Index) -> list[Axis]:
    return [position.axis for position in index if position.axis]


def index_over(spans: Iterable[tuple[Size, Size]], taken: Collection[Axis | None] = ()) -> Index:
    """An index that runs over each (offset, length), with the lowest variables that are free.

    Equal computations thereby get equal variables, and are found to be one.
    """
    index: list[Position] = []
    for offset, length in spans:
        axis = None if length == ONE else Axis(length, 0)
        while axis and (axis in taken or any(axis == position.axis for position in index)):
            axis = Axis(length, axis.copy + 1)
        index.append(Position(offset, axis))
    return tuple(index)


def whole(shape: Iterable[Size], taken: Collection[Axis | None] = ()) -> Index:
    return index_over(((ZERO, size) for size in shape), taken)


def shape_text(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(str, shape))}]"

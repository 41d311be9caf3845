"""A slot's value is a tensor, a list of tensors, or None."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

Value = Tensor | list[Tensor] | None
# For each value: None if it takes one place in the flat list, else the length of its list.
Structure = list[int | None]
Picker = Callable[[Sequence[Any]], Sequence[Any]]


def picker(positions: Sequence[int]) -> Picker:
    """Takes the items at these positions, without running any Python."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1 or None) if positions else slice(0))


def tensors_of(value: Value) -> list[Tensor]:
    return [] if value is None else value if isinstance(value, list) else [value]


def map_tensors(function: Callable[[Tensor], Any], value: Value) -> Any:
    return None if value is None else list(map(function, value)) if isinstance(value, list) else function(value)


def flatten(values: Iterable[Any]) -> tuple[list[Any], Structure]:
    flat: list[Any] = []
    structure: Structure = []
    for value in values:
        if isinstance(value, list):
            flat += value
            structure.append(len(value))
        else:
            flat.append(value)
            structure.append(None)
    return flat, structure


def unflatten(flat: Sequence[Any], structure: Structure) -> list[Any]:
    items = iter(flat)
    return [next(items) if length is None else [next(items) for _ in range(length)] for length in structure]


def spread(values: Sequence[Any], structure: Structure) -> list[Any]:
    """Flatten derivatives, where None may stand for a whole list."""
    flat: list[Any] = []
    for value, length in zip(values, structure, strict=True):
        if length is None:
            flat.append(None if isinstance(value, list) else value)
        else:
            flat += value[:length] if isinstance(value, list) and value else [None] * length
    return flat


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def as_result(values: Sequence[Any]) -> Any:
    """None, one value or a tuple, as a function with that many results returns them."""
    return tuple(values) if len(values) > 1 else values[0] if values else None

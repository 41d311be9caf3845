"""No sample calls: those are compared with a formula and trained, and these operators have neither."""

from collections.abc import Callable, Iterator
from typing import Any

from fusedops.ops._trial import Trial


def small() -> Iterator[Trial]:
    return iter(())


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    return iter(())

"""Sample calls of the matrix products."""

from collections.abc import Callable, Iterator
from typing import Any

from fusedops.ops._trial import Normal, Trial
from fusedops.ops.matmul import formula


def small() -> Iterator[Trial]:
    yield matmul(3, 37, 45, 70)
    normal = Normal()
    gradient = normal(70, 131)
    gradient[5:50] = 0
    arguments = {"input": gradient, "other": normal(131, 45, fan_in=131)}
    yield Trial("live_rows_matmul", "25 of 70 rows, 131 -> 45", formula.matmul, arguments)


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    yield matmul(48 * scale, 128, 64, 128), formula.matmul


def matmul(count: int, rows: int, depth: int, cols: int) -> Trial:
    normal = Normal()
    arguments = {"input": normal(count, rows, depth), "other": normal(count, depth, cols, fan_in=depth)}
    return Trial("matmul", f"{count} of {rows} rows, {depth} -> {cols}", formula.matmul, arguments)

"""Sample calls of the linear map."""

from collections.abc import Callable, Iterator
from typing import Any

from fusedops.ops._trial import Normal, Trial
from fusedops.ops.linear import formula


def small() -> Iterator[Trial]:
    yield linear(70, 45, 131)


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    yield linear(512 * scale, 768, 768), formula.linear


def linear(rows: int, inputs: int, outputs: int) -> Trial:
    normal = Normal()
    arguments = {
        "input": normal(rows, inputs),
        "weight": normal(outputs, inputs) / inputs**0.5,
        "bias": normal(outputs),
    }
    return Trial("linear", f"{rows} rows, {inputs} -> {outputs}", formula.linear, arguments)

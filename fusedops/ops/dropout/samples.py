"""Sample calls of dropout."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusedops.ops._trial import Normal, Trial
from fusedops.ops.dropout import formula


def small() -> Iterator[Trial]:
    yield dropout(70, 301)


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    yield dropout(1024 * scale, 768), lambda x, seed, rate: torch.nn.functional.dropout(x, rate)


def dropout(rows: int, width: int) -> Trial:
    arguments = {"x": Normal()(rows, width), "seed": torch.tensor(14), "rate": 0.25}
    return Trial("dropout", f"{rows} rows of {width}", formula.dropout, arguments)

"""Sample calls of the gated feed-forward."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusedops.ops._trial import Normal, Trial
from fusedops.ops.gated_feedforward import formula


def small() -> Iterator[Trial]:
    yield gated(5, 72, 300, "gelu", dropout_rate=0.0)
    yield gated(150, 72, 301, "silu", dropout_rate=0.25)


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    yield gated(1024 * scale, 512, 1536, "silu", dropout_rate=0.0), formula.gated_feedforward


def gated(rows: int, width: int, hidden: int, activation: str, dropout_rate: float) -> Trial:
    randn = Normal()
    arguments = {
        "x": randn(rows, width),
        "gate_weight": randn(width, hidden, fan_in=width),
        "up_weight": randn(hidden, width, fan_in=width).T,
        "down_weight": randn(width, hidden, fan_in=hidden).T,
        **{"gate_bias": randn(hidden), "up_bias": randn(hidden), "down_bias": randn(width)},
        **{"seed": torch.tensor(16), "activation": activation, "dropout_rate": dropout_rate},
    }
    return Trial("gated_feedforward", f"{rows} rows, {width} -> {hidden}", formula.gated_feedforward, arguments)

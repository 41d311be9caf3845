"""Sample calls of the losses' ops."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusedops.ops._trial import Normal, Trial
from fusedops.ops.cross_entropy import formula


def small() -> Iterator[Trial]:
    yield cross_entropy(37, 301, reduction="none")
    yield cross_entropy(5, 4107, label_smoothing=0.1)
    yield linear_cross_entropy(37, 24, 301, reduction="none")
    step = linear_cross_entropy(37, 24, 301, reduction="sum")
    yield replace(step, op=f"{step.op}_step", formula=formula.linear_cross_entropy_step, has_grad_kernel=False)


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    yield cross_entropy(128 * scale, 16384), formula.cross_entropy
    yield linear_cross_entropy(256 * scale, 128 * scale, 8192), formula.linear_cross_entropy


def cross_entropy(rows: int, classes: int, **options: Any) -> Trial:
    arguments = {"input": Normal()(rows, classes), "target": _targets(rows, classes), **options}
    return Trial("cross_entropy", f"{rows} rows of {classes}", formula.cross_entropy, arguments)


def linear_cross_entropy(rows: int, width: int, classes: int, **options: Any) -> Trial:
    randn = Normal()
    arguments = {
        "input": randn(rows, width),
        "linear_weight": randn(classes, width, fan_in=width),
        "target": _targets(rows, classes),
        "linear_bias": randn(classes),
        **options,
    }
    return Trial("linear_cross_entropy", f"{rows} rows, {width} -> {classes}", formula.linear_cross_entropy, arguments)


def _targets(rows: int, classes: int) -> Tensor:
    """The second is ignored."""
    return (torch.arange(rows) * 97 % classes).index_fill(0, torch.tensor(1), -100)

"""Sample calls of the RMS norm."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops.ops._trial import Normal, Trial
from fusedops.ops.rms_norm import formula


def small() -> Iterator[Trial]:
    yield rms_norm(37, 300)
    yield rms_norm(5, 4107)


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    yield rms_norm(2048 * scale, 1024), _torch_rms_norm


def rms_norm(rows: int, width: int) -> Trial:
    randn = Normal()
    arguments = {"input": randn(rows, width), "weight": randn(width), "eps": 1e-2}
    return Trial("rms_norm", f"{rows} rows of {width}", formula.rms_norm, arguments)


def _torch_rms_norm(input: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(input, [len(weight)], weight, eps)

"""Sample calls of the GRU's ops."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops.ops._trial import Normal, Trial
from fusedops.ops.gru import formula


def small() -> Iterator[Trial]:
    yield gru([2, 0, 4, 3], 40)
    yield gru([2, 0, 4, 3], 520)
    yield gru_layer(6, 7, 10, 40)


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    yield gru(list(range(18, 50)), 128), formula.gru
    yield gru_layer(64, 32, 128, 128), _TorchLayer(128, 128, bidirectional=True)


def gru(lengths: list[int], width: int) -> Trial:
    randn = Normal()
    arguments = {
        "input": randn(sum(lengths), 3 * width),
        "lengths": torch.tensor(lengths),
        "weight": randn(width, 3 * width, fan_in=width),
        "bias": randn(1, 3 * width),
        "h0": randn(len(lengths), width),
    }
    return Trial("gru", f"{len(lengths)} sequences, width {width}", formula.gru, arguments, on_host=("lengths",))


def gru_layer(steps: int, batch: int, features: int, width: int) -> Trial:
    randn = Normal()
    arguments = {"input": randn(steps, batch, features), "hx": randn(2, batch, width)}
    for way in ("", "_reverse"):
        arguments[f"weight_ih{way}"] = randn(3 * width, features, fan_in=features)
        arguments[f"weight_hh{way}"] = randn(3 * width, width, fan_in=width)
        arguments |= {f"bias_ih{way}": randn(3 * width), f"bias_hh{way}": randn(3 * width)}
    return Trial("gru_layer", f"{steps} steps both ways, batch {batch}, width {width}", formula.gru_layer, arguments)


class _TorchLayer(torch.nn.GRU):
    """With parameters of its own, which it lays out for cuDNN."""

    def forward(self, input: Tensor, hx: Tensor, **_: Tensor) -> Any:  # type: ignore[override]
        return super().forward(input, hx)

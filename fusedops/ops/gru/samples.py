"""Sample calls of the GRU's ops."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusedops.ops._recurrent.samples import TorchLayer, layer
from fusedops.ops._trial import Normal, Trial
from fusedops.ops.gru import formula

_layer = functools.partial(layer, "gru_layer", formula.gru_layer, blocks=3)


def small() -> Iterator[Trial]:
    yield gru([2, 0, 4, 3], 40)
    yield gru([2, 0, 4, 3], 520)
    yield _layer(steps=6, batch=7, features=10, width=40)


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    yield gru(list(range(18, 50)), 128), formula.gru
    yield _layer(steps=64, batch=32, features=128, width=128), TorchLayer(torch.nn.GRU, 128)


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

"""Sample calls of the RNN's op."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusedops.ops._recurrent.samples import TorchLayer, layer
from fusedops.ops._trial import Trial
from fusedops.ops.rnn import formula

_layer = functools.partial(layer, "rnn_layer_v2", formula.rnn_layer, blocks=1)


def small() -> Iterator[Trial]:
    yield _layer(steps=6, batch=7, features=10, width=40)
    yield _layer(steps=2, batch=2, features=10, width=520)
    yield layer("rnn_layer", formula.rnn_layer, blocks=1, steps=4, batch=3, features=10, width=20)


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    yield _layer(steps=64, batch=32, features=128, width=128), TorchLayer(torch.nn.RNN, 128)

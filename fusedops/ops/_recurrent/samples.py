"""Sample calls of a layer's op, in both directions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops.ops._trial import Normal, Trial


def layer(
    op: str,
    formula: Callable[..., Any],
    blocks: int,
    steps: int,
    batch: int,
    features: int,
    width: int,
    projection: int = 0,
) -> Trial:
    randn, state_width = Normal(), projection or width
    arguments = {"input": randn(steps, batch, features), "hx": randn(2, batch, state_width)}
    if op == "lstm_layer":
        arguments["cx"] = randn(2, batch, width)
    for way in ("", "_reverse"):
        arguments[f"weight_ih{way}"] = randn(blocks * width, features, fan_in=features)
        arguments[f"weight_hh{way}"] = randn(blocks * width, state_width, fan_in=state_width)
        arguments |= {f"bias_ih{way}": randn(blocks * width), f"bias_hh{way}": randn(blocks * width)}
        if projection:
            arguments[f"weight_hr{way}"] = randn(projection, width, fan_in=width)
    detail = f"{steps} steps both ways, batch {batch}, width {width}{f' -> {projection}' * bool(projection)}"
    return Trial(op, detail, formula, arguments)


class TorchLayer(torch.nn.Module):
    """Takes a trial's arguments, but has parameters of its own, which it lays out for cuDNN."""

    def __init__(self, kind: Callable[..., torch.nn.Module], width: int) -> None:
        super().__init__()
        self.layer = kind(width, width, bidirectional=True)

    def forward(self, input: Tensor, hx: Tensor, cx: Tensor | None = None, **_: Tensor) -> tuple[Tensor, ...]:
        out, last = self.layer(input, hx if cx is None else (hx, cx))
        return (out, last) if cx is None else (out, *last)

"""Sample calls of the feed-forward's ops."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusedops.ops._trial import Normal, Trial
from fusedops.ops.feedforward import formula


def small() -> Iterator[Trial]:
    yield feedforward(5, 72, 300, "ln1", "silu")
    yield feedforward(150, 72, 300)
    yield dropout_add_norm(3, 4100)


def races(scale: int) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    yield feedforward(1024 * scale, 512, 2048), _torch_feedforward


def feedforward(rows: int, width: int, hidden: int, norm: str = "ln2", activation: str = "gelu") -> Trial:
    randn = Normal()
    arguments = {
        "x": randn(rows, width),
        "linear1_weight": randn(width, hidden, fan_in=width),
        "linear2_weight": randn(width, hidden, fan_in=hidden).T,
        "linear1_bias": randn(hidden),
        "linear2_bias": randn(width),
        **{norm: True, f"{norm}_scale": randn(width), f"{norm}_bias": randn(width)},
        **{"dropout1_rate": 0.5, "dropout1_scale": 2.0, "dropout2_rate": 0.2, "dropout2_scale": 1.25},
        "seed": torch.tensor([11, 12]),
        "activation": activation,
    }
    return Trial("feedforward", f"{rows} rows, {width} -> {hidden}", formula.feedforward, arguments)


def dropout_add_norm(rows: int, width: int) -> Trial:
    randn = Normal()
    arguments = {
        **{name: randn(rows, width) for name in ("x", "residual")},
        **{name: randn(width) for name in ("bias", "ln_scale", "ln_bias")},
        **{"seed": torch.tensor(13), "dropout_rate": 0.5, "dropout_scale": 2.0, "ln": True},
    }
    return Trial("dropout_add_norm", f"{rows} rows of {width}", formula.dropout_add_norm, arguments)


def _torch_feedforward(**arguments: Any) -> Tensor:
    """The formula imitates the kernels' random bits, at a cost that torch's dropout does not have."""
    linear, dropout = torch.nn.functional.linear, torch.nn.functional.dropout
    x, activate = arguments["x"], formula.ACTIVATIONS[arguments["activation"]]
    hidden = activate(linear(x, arguments["linear1_weight"].T, arguments["linear1_bias"]))
    y = linear(dropout(hidden, arguments["dropout1_rate"]), arguments["linear2_weight"].T, arguments["linear2_bias"])
    total = x + dropout(y, arguments["dropout2_rate"])
    return torch.nn.functional.layer_norm(total, x.shape[-1:], arguments["ln2_scale"], arguments["ln2_bias"])

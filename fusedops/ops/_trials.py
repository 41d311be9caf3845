"""Sample calls of each built-in op, on which its kernels are compared with its formula."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedops.ops import _feedforward_formula, gate_attention
from fusedops.ops.gru import gru_formula, gru_layer_formula

_HOST_ARGUMENTS = ("lengths", "batch_sizes")


@dataclass(frozen=True)
class Trial:
    op: str
    detail: str
    formula: Callable[..., Any]
    arguments: dict[str, Any]

    def placed(self, device: torch.device, dtype: torch.dtype) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The arguments on `device`, and those among them that need a gradient."""
        leaves: dict[str, Tensor] = {}

        def place(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [place(name, item) for item in value]
            if not isinstance(value, Tensor) or name in _HOST_ARGUMENTS:
                return value
            if not value.is_floating_point():
                return value.to(device)
            return leaves.setdefault(name, value.to(device, dtype, copy=True).requires_grad_())

        return {name: place(name, value) for name, value in self.arguments.items()}, leaves

    def results(self, function: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        """The output and every gradient, in float64 on the CPU."""
        arguments, leaves = self.placed(device, dtype)
        outputs = function(**arguments)
        out = outputs.flatten() if isinstance(outputs, Tensor) else torch.cat([output.flatten() for output in outputs])
        gradients = torch.autograd.grad(out, list(leaves.values()), _Normal(1)(len(out)).to(device, dtype))
        results = {"the output": out.detach()}
        results |= {f"the gradient of {name}": grad for name, grad in zip(leaves, gradients, strict=True)}
        return {name: result.to("cpu", torch.float64) for name, result in results.items()}

    def exact_results(self) -> dict[str, Tensor]:
        return self.results(self.formula, torch.device("cpu"), torch.float64)


def relative_error(got: Tensor, exact: Tensor) -> float:
    return float((got - exact).norm() / exact.norm())


class _Normal:
    """Draws from a generator of its own."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, fan_in: int = 1) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32) / math.sqrt(fan_in)


def feedforward(rows: int, width: int, hidden: int, norm: str = "ln2", activation: str = "gelu") -> Trial:
    randn = _Normal()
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
    return Trial("feedforward", f"{rows} rows, {width} -> {hidden}", _feedforward_formula.feedforward, arguments)


def dropout_add_norm(rows: int, width: int) -> Trial:
    randn = _Normal()
    arguments = {
        **{name: randn(rows, width) for name in ("x", "residual")},
        **{name: randn(width) for name in ("bias", "ln_scale", "ln_bias")},
        **{"seed": torch.tensor(13), "dropout_rate": 0.5, "dropout_scale": 2.0, "ln": True},
    }
    return Trial("dropout_add_norm", f"{rows} rows of {width}", _feedforward_formula.dropout_add_norm, arguments)


def attention(rows: int, queries: int, keys: int, width: int, heads: int, head_width: int) -> Trial:
    randn, channels = _Normal(), heads * head_width
    arguments = {
        "query": randn(rows, queries, width),
        "key": randn(rows, keys, width),
        **{f"{name}_weight": randn(channels, width, fan_in=width) for name in ("query", "key", "value", "gate")},
        **{f"{name}_bias": randn(channels) for name in ("query", "value", "gate")},
        "key_bias": None,  # the softmax cancels it, so its gradient is nothing but rounding
        "out_weight": randn(width, channels, fan_in=channels),
        "out_bias": randn(width),
        "score_masks": [randn(rows, 1, 1, keys) < 1],
        "score_biases": [randn(heads, queries, keys)],
        "num_heads": heads,
    }
    detail = f"{rows} rows of {queries}, {heads} head{'s' * (heads > 1)} of {head_width}"
    return Trial("gate_attention", detail, gate_attention.formula, arguments)


def gru(lengths: list[int], width: int) -> Trial:
    randn = _Normal()
    arguments = {
        "input": randn(sum(lengths), 3 * width),
        "lengths": torch.tensor(lengths),
        "weight": randn(width, 3 * width, fan_in=width),
        "bias": randn(1, 3 * width),
        "h0": randn(len(lengths), width),
    }
    return Trial("gru", f"{len(lengths)} sequences, width {width}", gru_formula, arguments)


def gru_layer(steps: int, batch: int, features: int, width: int) -> Trial:
    randn = _Normal()
    arguments = {"input": randn(steps, batch, features), "hx": randn(2, batch, width)}
    for way in ("", "_reverse"):
        arguments[f"weight_ih{way}"] = randn(3 * width, features, fan_in=features)
        arguments[f"weight_hh{way}"] = randn(3 * width, width, fan_in=width)
        arguments |= {f"bias_ih{way}": randn(3 * width), f"bias_hh{way}": randn(3 * width)}
    return Trial("gru_layer", f"{steps} steps both ways, batch {batch}, width {width}", gru_layer_formula, arguments)


def small_trials() -> Iterator[Trial]:
    """The sizes span several tiles, with a ragged edge, and differ enough to take each kernel's different paths."""
    yield feedforward(5, 72, 300, "ln1", "silu")
    yield feedforward(150, 72, 300)
    yield dropout_add_norm(3, 4100)
    yield attention(2, 70, 133, 24, heads=2, head_width=12)
    yield attention(2, 70, 83, 24, heads=1, head_width=64)
    yield attention(1, 20, 40, 24, heads=1, head_width=128)
    yield gru([2, 0, 4, 3], 40)
    yield gru([2, 0, 4, 3], 520)
    yield gru_layer(6, 7, 10, 40)

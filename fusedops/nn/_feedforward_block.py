"""Runs a module's feed-forward children as one fused operator."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.nn._bypass import (
    LINEAR,
    call_obstacle,
    child_obstacle,
    definer,
    dtype_obstacle,
    find,
    global_hook_obstacle,
    is_patched,
    weight_and_bias,
    weights_obstacle,
)
from fusedops.nn._device_rules import device_obstacle
from fusedops.nn._tools import wants_stock_code
from fusedops.nn._unfused_calls import forget_unfused, note_unfused
from fusedops.ops.feedforward import fused_feedforward

SEQUENTIAL = "torch.nn.modules.container.Sequential"
_LINEARS = (LINEAR, "transformers.pytorch_utils.Conv1D")
_DROPOUTS = ("torch.nn.modules.dropout.Dropout", "torch.nn.modules.linear.Identity")
_NORMS = ("torch.nn.modules.normalization.LayerNorm",)
_ACTIVATION_FUNCTIONS = ((F.relu, "relu"), (torch.relu, "relu"), (F.gelu, "gelu"), (F.silu, "silu"))
_ACTIVATION_MODULES = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
    "transformers.activations.SiLUActivation": "silu",
}


@dataclass
class FeedForwardBlock:
    """Where a module keeps each part of `fused_feedforward`'s formula, as dotted paths."""

    linear1: str
    linear2: str
    activation: str | None  # None: the code calls the erf form of gelu itself
    dropout1: str | None = None
    dropout2: str | None = None
    norm: str | None = None
    norm_first: bool = False
    add_residual: bool = False
    containers: Mapping[str, str] = field(default_factory=dict)  # modules around the parts, and the class of each
    method: str = "forward"  # takes x alone, and computes the formula
    _paths: tuple[tuple[str, tuple[str, ...]], ...] = field(init=False)

    def __post_init__(self) -> None:
        paths = (*self.containers, self.linear1, self.linear2, self.activation, self.dropout1, self.dropout2, self.norm)
        self._paths = tuple((path, tuple(path.split("."))) for path in paths if path)

    def obstacle(self, module: nn.Module) -> str | None:
        parts = self._parts(module)
        if obstacle := self._obstacle(parts, in_call=False):
            return obstacle
        weight = weight_and_bias(parts[self.linear1])[0]
        return device_obstacle("feedforward", weight, weight.dtype, patched=is_patched(module), load=False)

    def run(self, module: nn.Module, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for `original`, the module's own method."""
        inputs, patched = (*args, *kwargs.values()), is_patched(module)
        if len(inputs) != 1 or wants_stock_code(patched):
            return original(module, *args, **kwargs)
        x, parts = inputs[0], self._parts(module)
        if obstacle := self._obstacle(parts, in_call=True) or self._call_obstacle(parts, x, patched):
            out = original(module, *args, **kwargs)
            note_unfused(module, obstacle, self.obstacle)
            return out
        forget_unfused(module)
        if not x.is_nested:
            return self._fused(parts, x)
        sequences = x.unbind()
        rows = self._fused(parts, torch.cat(sequences))
        return torch.nested.as_nested_tensor(list(rows.split([len(sequence) for sequence in sequences])))

    def _parts(self, module: nn.Module) -> dict[str, Any]:
        return {path: find(module, names) for path, names in self._paths}

    def _obstacle(self, parts: dict[str, Any], in_call: bool) -> str | None:
        for path, stock in self.containers.items():
            if obstacle := child_obstacle(path, parts[path], (stock,)):
                return obstacle
            if stock == SEQUENTIAL and any(f"{path}.{name}" not in parts for name in parts[path]._modules):
                return f"`{path}` has layers that are not known"
        for weighted, kinds in ((self.linear1, _LINEARS), (self.linear2, _LINEARS), (self.norm, _NORMS)):
            if weighted and (
                obstacle := child_obstacle(weighted, parts[weighted], kinds)
                or weights_obstacle(weighted, parts[weighted], in_call)
            ):
                return obstacle
        for dropout in (self.dropout1, self.dropout2):
            if dropout and (obstacle := _dropout_obstacle(dropout, parts[dropout])):
                return obstacle
        if self.activation and (obstacle := _activation_obstacle(self.activation, parts[self.activation])):
            return obstacle
        if self.norm and (obstacle := _norm_obstacle(self.norm, parts[self.norm])):
            return obstacle
        if _widths(parts[self.linear1])[0] != _widths(parts[self.linear2])[1]:
            return f"`{self.linear2}` does not return to the width of the input"
        return global_hook_obstacle()

    def _call_obstacle(self, parts: dict[str, Any], x: Any, patched: bool) -> str | None:
        linear = parts[self.linear1]
        if obstacle := call_obstacle(x) or dtype_obstacle(x, weight_and_bias(linear)[0]):
            return obstacle
        return device_obstacle("feedforward", x, x.dtype, patched=patched, load=True)

    def _fused(self, parts: dict[str, Any], x: Tensor) -> Tensor:
        weight1, bias1 = _in_by_out(parts[self.linear1])
        weight2, bias2 = _in_by_out(parts[self.linear2])
        norm = parts[self.norm] if self.norm else None
        scale, shift, epsilon = (None, None, 0.0) if norm is None else (*weight_and_bias(norm), float(norm.eps))
        return fused_feedforward(
            x,
            weight1,
            weight2,
            bias1,
            bias2,
            ln1_scale=scale,
            ln1_bias=shift,
            ln2_scale=scale,
            ln2_bias=shift,
            dropout1_rate=_rate(parts[self.dropout1]) if self.dropout1 else 0.0,
            dropout2_rate=_rate(parts[self.dropout2]) if self.dropout2 else 0.0,
            activation=_activation_name(parts[self.activation]) if self.activation else "gelu",
            ln1_epsilon=epsilon,
            ln2_epsilon=epsilon,
            pre_layer_norm=self.norm_first,
            layer_norm=norm is not None,
            add_residual=self.add_residual,
        )


def _in_by_out(linear: Any) -> tuple[Tensor, Tensor | None]:
    weight, bias = weight_and_bias(linear)
    return weight.t() if isinstance(linear, nn.Linear) else weight, bias


def _widths(linear: Any) -> tuple[int, int]:
    return (linear.in_features, linear.out_features) if isinstance(linear, nn.Linear) else (linear.nx, linear.nf)


def _rate(dropout: nn.Module) -> float:
    return float(dropout.p) if isinstance(dropout, nn.Dropout) and dropout.training else 0.0


def _is_number(value: Any) -> bool:
    """torch takes a 0-d tensor for a number, as a schedule may leave one. Tracing cannot read its value."""
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.dim() == 0 and not (value.requires_grad or torch.compiler.is_compiling())
    return isinstance(value, (float, int, numbers.Real))


def _dropout_obstacle(path: str, dropout: Any) -> str | None:
    if obstacle := child_obstacle(path, dropout, _DROPOUTS):
        return obstacle
    if isinstance(dropout, nn.Dropout) and not (_is_number(dropout.p) and 0 <= dropout.p <= 1):
        return f"`{path}.p` is not a plain number from 0 to 1"
    return None


def _norm_obstacle(path: str, norm: Any) -> str | None:
    if len(norm.normalized_shape) != 1:
        return f"`{path}` normalises more than the last dimension"
    return None if _is_number(norm.eps) and norm.eps >= 0 else f"`{path}.eps` is not a plain number from 0 up"


def _activation_name(activation: Any) -> str:
    """The operator's name for a function or a module, or "" if it has none."""
    if isinstance(activation, nn.GELU) and activation.approximate == "tanh":
        return "gelu_tanh"
    for function, name in _ACTIVATION_FUNCTIONS:
        if activation is function:
            return name
    return _ACTIVATION_MODULES.get(definer(activation), "")


def _activation_obstacle(path: str, activation: Any) -> str | None:
    if isinstance(activation, nn.Module):
        return child_obstacle(path, activation, _ACTIVATION_MODULES)
    return None if _activation_name(activation) else f"`{path}` is not relu, gelu or silu"

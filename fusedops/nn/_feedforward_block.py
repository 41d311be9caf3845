"""Runs the feed-forward children of one of our layers as one fused operator."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops._torch import nested_like, rows_of
from fusedops.nn._feedforward_call import FeedForwardCall, Norm
from fusedops.ops.packed.layers import Projection
from fusedops.policy import outcomes
from fusedops.policy.devices import device_obstacle, dropout_obstacle
from fusedops.policy.guards import (
    LINEAR,
    call_obstacle,
    child_obstacle,
    child_of,
    definer,
    dtype_obstacle,
    global_hook_obstacle,
    is_frozen,
    weight_and_bias,
    weights_obstacle,
)
from fusedops.policy.tools import wants_stock_code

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
    """The names under which a layer keeps each part of the formula of `fused_feedforward` or its gated kin."""

    linear1: str
    linear2: str
    activation: str
    dropout1: str
    dropout2: str | None = None
    norm: str | None = None
    norm_first: bool = False
    add_residual: bool = False
    up: str | None = None  # the layer whose result the activation gates
    names: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        parts = self.linear1, self.up, self.linear2, self.activation, self.dropout1, self.dropout2, self.norm
        self.names = tuple(part for part in parts if part)

    @property
    def operator(self) -> str:
        return "feedforward" if self.up is None else "gated_feedforward"

    def obstacle(self, module: nn.Module) -> str | None:
        parts = self._parts(module)
        if obstacle := self._obstacle(parts, in_call=False):
            return obstacle
        weight = weight_and_bias(parts[self.linear1])[0]
        return device_obstacle(self.operator, weight, weight.dtype, patched=False, load=False)

    def run(self, module: nn.Module, unfused: Callable[..., Tensor], x: Any, process_group: Any = None) -> Tensor:
        """Stands in for `unfused(module, x)`."""
        if wants_stock_code(patched=False):
            return unfused(module, x)
        parts = self._parts(module)
        if obstacle := outcomes.as_in_first_run(module, self._call_obstacle, parts, x):
            out = unfused(module, x)
            outcomes.note_unfused(module, obstacle, self.obstacle)
            return out
        outcomes.note_block(module, None)
        norm = parts[self.norm] if self.norm else None
        call = FeedForwardCall(
            first=_projection(parts[self.linear1]),
            up=_projection(parts[self.up]) if self.up else None,
            last=_projection(parts[self.linear2]),
            activation=_activation_name(parts[self.activation]),
            rates=self._rates(parts),
            norm=None if norm is None else Norm(*weight_and_bias(norm), float(norm.eps), self.norm_first),
            add_residual=self.add_residual,
        )
        rows = rows_of(x)
        if not self._is_frozen(parts):
            out = call.run(rows, process_group)
        elif process_group is None and (frozen := call.run_frozen(rows)) is not None:
            out = frozen
        else:
            return unfused(module, x)
        return nested_like(x, out) if x.is_nested else out

    def _is_frozen(self, parts: dict[Any, Any]) -> bool:
        return any(is_frozen(weight_and_bias(parts[name])[0]) for name in (self.linear1, self.up, self.linear2) if name)

    def _parts(self, module: nn.Module) -> dict[Any, Any]:
        return {name: child_of(module, name) for name in self.names}

    def _rates(self, parts: dict[Any, Any]) -> tuple[float, float]:
        return _rate(parts[self.dropout1]), _rate(parts[self.dropout2]) if self.dropout2 else 0.0

    def _obstacle(self, parts: dict[Any, Any], in_call: bool) -> str | None:
        for name in (self.linear1, self.up, self.linear2, self.norm):
            if name and (
                obstacle := child_obstacle(name, parts[name], _NORMS if name == self.norm else (LINEAR,))
                or weights_obstacle(name, parts[name], in_call, may_be_frozen=True)
            ):
                return obstacle
        for name in (self.dropout1, self.dropout2):
            if name and (obstacle := _rate_obstacle(name, parts[name])):
                return obstacle
        if obstacle := _activation_obstacle(self.activation, parts[self.activation]):
            return obstacle
        if self.norm and (obstacle := _norm_obstacle(self.norm, parts[self.norm])):
            return obstacle
        first, up = parts[self.linear1], parts[self.up] if self.up else None
        if up is None and first.in_features != parts[self.linear2].out_features:
            return f"`{self.linear2}` does not return to the width of the input"
        if up is not None and (up.in_features, up.out_features) != (first.in_features, first.out_features):
            return f"`{self.up}` and `{self.linear1}` differ in shape"
        return global_hook_obstacle()

    def _call_obstacle(self, module: nn.Module, parts: dict[Any, Any], x: Any) -> str | None:
        if obstacle := self._obstacle(parts, in_call=True) or call_obstacle(x):
            return obstacle
        for name in (self.linear1, self.up, self.linear2):
            if name and (obstacle := dtype_obstacle(x, weight_and_bias(parts[name])[0])):
                return obstacle
        operator = "packed" if self._is_frozen(parts) else self.operator
        obstacle = device_obstacle(operator, x, x.dtype, patched=False, load=True)
        return obstacle or (dropout_obstacle(x, patched=False) if max(self._rates(parts)) > 0 else None)


def _projection(linear: Any) -> Projection:
    return *weight_and_bias(linear), True


def _rate(layer: Any) -> float:
    return float(layer.p) if isinstance(layer, nn.Dropout) and layer.training else 0.0


def _is_number(value: Any) -> bool:
    """torch takes a 0-d tensor for a number, as a schedule may leave one. Tracing cannot read its value."""
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.dim() == 0 and not (value.requires_grad or torch.compiler.is_compiling())
    return isinstance(value, (float, int, numbers.Real))


def _rate_obstacle(path: str, layer: Any) -> str | None:
    if obstacle := child_obstacle(path, layer, _DROPOUTS):
        return obstacle
    if isinstance(layer, nn.Dropout) and not (_is_number(layer.p) and 0 <= layer.p <= 1):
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
    return _ACTIVATION_MODULES.get(definer(activation), "") if isinstance(activation, nn.Module) else ""


def _activation_obstacle(path: str, activation: Any) -> str | None:
    if isinstance(activation, nn.Module):
        return child_obstacle(path, activation, _ACTIVATION_MODULES)
    return None if _activation_name(activation) else f"`{path}` is not relu, gelu or silu"

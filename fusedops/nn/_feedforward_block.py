"""Runs a module's feed-forward children as one fused operator."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops._torch import nested_like
from fusedops.nn._bypass import (
    LINEAR_LAYERS,
    call_obstacle,
    child_obstacle,
    definer,
    dtype_obstacle,
    find,
    global_hook_obstacle,
    is_patched,
    weight_and_bias,
    weights_obstacle,
    widths,
)
from fusedops.nn._device_rules import device_obstacle
from fusedops.nn._tools import wants_stock_code
from fusedops.nn._unfused_calls import forget_unfused, note_unfused
from fusedops.ops.dropout import dropout
from fusedops.ops.feedforward import fused_feedforward
from fusedops.ops.gated_feedforward import fused_gated_feedforward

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
    """Where a module keeps each part of the formula of `fused_feedforward` or its gated kin, as dotted paths."""

    linear1: str
    linear2: str
    activation: str | None  # None: it is `activation_name`
    dropout1: str | float | None = None  # a number is the rate itself
    dropout2: str | float | None = None
    norm: str | None = None
    norm_first: bool = False
    add_residual: bool = False
    activation_name: str = ""
    up: str | None = None  # the layer whose result the activation gates
    gate_half: int | None = None  # or else which half of `linear1` gates the other
    paths: tuple[str, ...] = field(init=False)
    _names: tuple[tuple[str, tuple[str, ...]], ...] = field(init=False)

    def __post_init__(self) -> None:
        parts = self.linear1, self.up, self.linear2, self.activation, self.dropout1, self.dropout2, self.norm
        self.paths = tuple(part for part in parts if isinstance(part, str))
        self._names = tuple((path, tuple(path.split("."))) for path in self.paths)

    @property
    def operator(self) -> str:
        return "feedforward" if self.up is None and self.gate_half is None else "gated_feedforward"

    def obstacle(self, module: nn.Module) -> str | None:
        parts = self._parts(module)
        if obstacle := self._obstacle(parts, in_call=False):
            return obstacle
        weight = weight_and_bias(parts[self.linear1])[0]
        return device_obstacle(self.operator, weight, weight.dtype, patched=is_patched(module), load=False)

    def run(
        self,
        module: nn.Module,
        original: Callable[..., Tensor],
        x: Any,
        own_obstacle: Callable[[Any], str | None] | None = None,
        process_group: Any = None,
    ) -> Tensor:
        """Stands in for `original`, the module's own method. `own_obstacle` is as for `note_unfused`."""
        patched = is_patched(module)
        if wants_stock_code(patched):
            return original(module, x)
        parts = self._parts(module)
        if obstacle := self._obstacle(parts, in_call=True) or self._call_obstacle(parts, x, patched):
            out = original(module, x)
            # torch 2.11's Dynamo cannot take the truth of a method, as `or` would.
            note_unfused(module, obstacle, self.obstacle if own_obstacle is None else own_obstacle)
            return out
        forget_unfused(module)
        fused = self._plain if self.operator == "feedforward" else self._gated
        if not x.is_nested:
            return fused(parts, x, process_group)
        rows = x.contiguous().values()[: x.numel()].view(-1, x.size(-1))
        return nested_like(x, fused(parts, rows, process_group))

    def _parts(self, module: nn.Module) -> dict[Any, Any]:
        return {path: find(module, names) for path, names in self._names}

    def _obstacle(self, parts: dict[Any, Any], in_call: bool) -> str | None:
        for weighted, kinds in (
            (self.linear1, LINEAR_LAYERS),
            (self.up, LINEAR_LAYERS),
            (self.linear2, LINEAR_LAYERS),
            (self.norm, _NORMS),
        ):
            if weighted and (
                obstacle := child_obstacle(weighted, parts[weighted], kinds)
                or weights_obstacle(weighted, parts[weighted], in_call)
            ):
                return obstacle
        for source in (self.dropout1, self.dropout2):
            if isinstance(source, str) and (obstacle := _dropout_obstacle(source, parts[source])):
                return obstacle
        if self.activation and (obstacle := _activation_obstacle(self.activation, parts[self.activation])):
            return obstacle
        if self.norm and (obstacle := _norm_obstacle(self.norm, parts[self.norm])):
            return obstacle
        first = widths(parts[self.linear1])
        if self.operator == "feedforward" and first[0] != widths(parts[self.linear2])[1]:
            return f"`{self.linear2}` does not return to the width of the input"
        if self.up and widths(parts[self.up]) != first:
            return f"`{self.up}` and `{self.linear1}` differ in shape"
        return global_hook_obstacle()

    def _call_obstacle(self, parts: dict[Any, Any], x: Any, patched: bool) -> str | None:
        if obstacle := call_obstacle(x):
            return obstacle
        for path in (self.linear1, self.up, self.linear2):
            if path and (obstacle := dtype_obstacle(x, weight_and_bias(parts[path])[0])):
                return obstacle
        return device_obstacle(self.operator, x, x.dtype, patched=patched, load=True)

    def _activation(self, parts: dict[Any, Any]) -> str:
        return _activation_name(parts[self.activation]) if self.activation else self.activation_name

    def _plain(self, parts: dict[Any, Any], x: Tensor, process_group: Any) -> Tensor:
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
            dropout1_rate=_rate(parts, self.dropout1),
            dropout2_rate=_rate(parts, self.dropout2),
            activation=self._activation(parts),
            ln1_epsilon=epsilon,
            ln2_epsilon=epsilon,
            pre_layer_norm=self.norm_first,
            layer_norm=norm is not None,
            add_residual=self.add_residual,
            process_group=process_group,
        )

    def _gated(self, parts: dict[Any, Any], x: Tensor, process_group: Any) -> Tensor:
        """The operator ends with its last product, so the rest of the formula surrounds it."""
        gate, down = _in_by_out(parts[self.linear1]), _in_by_out(parts[self.linear2])
        if self.gate_half is None:
            up = _in_by_out(parts[self.up])
        else:
            # Split in the layout of the parameter, which its gradient then has too.
            weights = [half.t() for half in gate[0].t().chunk(2)]
            halves = list(zip(weights, (None, None) if gate[1] is None else gate[1].chunk(2), strict=True))
            gate, up = halves[self.gate_half], halves[1 - self.gate_half]
        y = fused_gated_feedforward(
            parts[self.norm](x) if self.norm and self.norm_first else x,
            gate[0],
            up[0],
            down[0],
            gate[1],
            up[1],
            down[1],
            activation=self._activation(parts),
            dropout_rate=_rate(parts, self.dropout1),
            process_group=process_group,
        )
        if rate := _rate(parts, self.dropout2):
            unavailable = device_obstacle("dropout", y, y.dtype, patched=True, load=y.is_cpu)
            y = F.dropout(y, rate) if unavailable else dropout(y, rate)
        z = x + y if self.add_residual else y
        return parts[self.norm](z) if self.norm and not self.norm_first else z


def _in_by_out(linear: Any) -> tuple[Tensor, Tensor | None]:
    weight, bias = weight_and_bias(linear)
    return weight.t() if isinstance(linear, nn.Linear) else weight, bias


def _rate(parts: dict[Any, Any], source: str | float | None) -> float:
    if not isinstance(source, str):
        return source or 0.0
    layer = parts[source]
    return float(layer.p) if isinstance(layer, nn.Dropout) and layer.training else 0.0


def _is_number(value: Any) -> bool:
    """torch takes a 0-d tensor for a number, as a schedule may leave one. Tracing cannot read its value."""
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.dim() == 0 and not (value.requires_grad or torch.compiler.is_compiling())
    return isinstance(value, (float, int, numbers.Real))


def _dropout_obstacle(path: str, layer: Any) -> str | None:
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
    return _ACTIVATION_MODULES.get(definer(activation), "")


def _activation_obstacle(path: str, activation: Any) -> str | None:
    if isinstance(activation, nn.Module):
        return child_obstacle(path, activation, _ACTIVATION_MODULES)
    return None if _activation_name(activation) else f"`{path}` is not relu, gelu or silu"

"""Runs a module's feed-forward children as one fused operator."""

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
    find,
    warn_unfused,
    weight_and_bias,
    weights_obstacle,
)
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
        return self._obstacle(self._parts(module), in_call=False)

    def run(self, module: nn.Module, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for `original`, the module's own method."""
        inputs = (*args, *kwargs.values())
        out = self.try_fused(module, inputs[0]) if len(inputs) == 1 else None
        return original(module, *args, **kwargs) if out is None else out

    def try_fused(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """The block's result; or None, with a warning, if the children have to be called."""
        parts = self._parts(module)
        obstacle = self._obstacle(parts, in_call=True) or call_obstacle(x, weight_and_bias(parts[self.linear1])[0])
        if obstacle:
            warn_unfused(module, obstacle)
            return None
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
            if dropout and (obstacle := child_obstacle(dropout, parts[dropout], _DROPOUTS)):
                return obstacle
        if self.activation and (obstacle := _activation_obstacle(self.activation, parts[self.activation])):
            return obstacle
        if self.norm and len(parts[self.norm].normalized_shape) != 1:
            return f"`{self.norm}` normalises more than the last dimension"
        if _widths(parts[self.linear1])[0] != _widths(parts[self.linear2])[1]:
            return f"`{self.linear2}` does not return to the width of the input"
        return None

    def _fused(self, parts: dict[str, Any], x: Tensor) -> Tensor:
        weight1, bias1 = _in_by_out(parts[self.linear1])
        weight2, bias2 = _in_by_out(parts[self.linear2])
        norm = parts[self.norm] if self.norm else None
        scale, shift, epsilon = (None, None, 0.0) if norm is None else (*weight_and_bias(norm), norm.eps)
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
    return dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0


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

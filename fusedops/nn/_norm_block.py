"""Runs a module that is an RMS norm as the fused operator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fusedops.nn._bypass import find, global_hook_obstacle, unusual_weight
from fusedops.nn._device_rules import device_obstacle
from fusedops.nn._unfused_calls import forget_unfused, note_unfused
from fusedops.ops.rms_norm import rms_norm


@dataclass(frozen=True)
class NormBlock:
    """`x / sqrt(mean(x**2) + epsilon) * (weight + offset)`, for one dtype of the input."""

    operator: ClassVar[str] = "rms_norm"

    epsilon: float
    dtype: torch.dtype  # of the result
    weight: str | None = None  # a dotted path
    offset: int = 0
    width: int | None = None  # if the code insists on one

    def obstacle(self, module: nn.Module) -> str | None:
        if (weight := self._weight(module)) is None:
            return None
        obstacle = self._weight_obstacle(weight, in_call=False)
        return obstacle or device_obstacle(self.operator, weight, weight.dtype, patched=True, load=False)

    def run(
        self, module: nn.Module, original: Callable[..., Tensor], x: Tensor, own_obstacle: Callable[[Any], str | None]
    ) -> Tensor:
        weight = self._weight(module)
        if obstacle := self._call_obstacle(x, weight):
            out = original(module, x)
            note_unfused(module, obstacle, own_obstacle)
            return out
        forget_unfused(module)
        if self.offset:
            weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) + self.offset
        if x.dtype != self.dtype:
            x = x.to(torch.promote_types(x.dtype, self.dtype))
        out = rms_norm(x, x.shape[-1:], weight, self.epsilon)
        return out if out.dtype == self.dtype else out.to(self.dtype)

    def _weight(self, module: nn.Module) -> Any:
        if self.weight in module._parameters:
            return module._parameters[self.weight]
        return find(module, self.weight.split(".")) if self.weight else None

    def _weight_obstacle(self, weight: Tensor, in_call: bool) -> str | None:
        if kind := unusual_weight(weight, in_call):
            return f"`{self.weight}` is {kind}"
        if weight.dim() != 1:
            return f"`{self.weight}` has {weight.dim()} dimensions"
        return global_hook_obstacle() if "." in str(self.weight) else None

    def _call_obstacle(self, x: Tensor, weight: Tensor | None) -> str | None:
        if x.is_nested or x.dim() == 0:
            return "its input is nested, or a scalar"
        if self.width not in (None, x.shape[-1]):
            return f"its input is not {self.width} wide"
        if weight is not None:
            if obstacle := self._weight_obstacle(weight, in_call=True):
                return obstacle
            if weight.shape[0] != x.shape[-1]:
                return f"`{self.weight}` is not as wide as its input"
        return device_obstacle(self.operator, x, x.dtype, patched=True, load=True)

"""Sample calls of the built-in ops, which each operator lists in its `samples.py`."""

import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fusedops.build.backends import Gpu
from fusedops.ops._sources import OLDEST_GPU_FOR_HALF_TYPES, operator_names


@dataclass(frozen=True)
class Trial:
    """One call of `torch.ops.fusedops.<op>`."""

    op: str
    detail: str
    formula: Callable[..., Any]
    arguments: dict[str, Any]
    on_host: tuple[str, ...] = ()  # the tensors that stay on the CPU
    needs_tensor_cores: bool = False  # for half types
    has_grad_kernel: bool = True

    def dtypes_on(self, gpu: Gpu | None) -> list[torch.dtype]:
        """An older GPU's cuBLAS may refuse bfloat16."""
        if gpu is None or gpu.capability >= OLDEST_GPU_FOR_HALF_TYPES:
            return [torch.float64, torch.float32, torch.float16, torch.bfloat16]
        return [torch.float64, torch.float32, *[torch.float16] * (not self.needs_tensor_cores)]

    def placed(self, device: torch.device, dtype: torch.dtype) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The arguments on `device`, and those among them that need a gradient."""
        leaves: dict[str, Tensor] = {}

        def place(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [place(name, item) for item in value]
            if not isinstance(value, Tensor) or name in self.on_host:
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
        results = {"the output": out.detach()}
        if self.has_grad_kernel:
            gradients = torch.autograd.grad(out, list(leaves.values()), Normal(1)(len(out)).to(device, dtype))
            results |= {f"the gradient of {name}": grad for name, grad in zip(leaves, gradients, strict=True)}
        return {name: result.to("cpu", torch.float64) for name, result in results.items()}

    def exact_results(self) -> dict[str, Tensor]:
        return self.results(self.formula, torch.device("cpu"), torch.float64)


def small_trials(*operators: str) -> Iterator[Trial]:
    """Sizes that span several tiles, with a ragged edge, and differ enough to take each of a kernel's paths."""
    for samples in _samples(operators):
        yield from samples.small()


def races(scale: int, *operators: str) -> Iterator[tuple[Trial, Callable[..., Any]]]:
    """Sizes worth timing, each with the function that stands for torch."""
    for samples in _samples(operators):
        yield from samples.races(scale)


def _samples(operators: tuple[str, ...]) -> Iterator[ModuleType]:
    return (importlib.import_module(f"fusedops.ops.{name}.samples") for name in operators or operator_names())


def relative_error(got: Tensor, exact: Tensor) -> float:
    return float((got - exact).norm() / exact.norm())


class Normal:
    """Draws from a generator of its own."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, fan_in: int = 1) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32) / math.sqrt(fan_in)

"""Records what really runs fused in a step."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fusedops.nn._unfused_calls import watchers


class _KernelCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators = Counter[str]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "fusedops" in op.namespace and "grad" not in op._opname:
            self.operators[op._opname] += 1
        return op(*args, **(kwargs or {}))


class Watch:
    """While it is entered, patched modules tell it how each call went."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._counter = _KernelCounter()
        self._inside: list[nn.Module] = []
        # By the module's name and what it ran: the obstacle of each call, or None for a fused one.
        self.outcomes: dict[tuple[str, str], Counter[str | None]] = defaultdict(Counter)

    @property
    def operators(self) -> Counter[str]:
        """The forward calls that reached a kernel."""
        return self._counter.operators

    def __enter__(self) -> "Watch":
        watchers.append(self)
        self._counter.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._counter.__exit__(*error)
        watchers.remove(self)

    def block_ran(self, module: nn.Module, obstacle: str | None) -> None:
        if module in self._names:
            self.outcomes[self._names[module], type(module).__name__][obstacle] += 1

    @contextlib.contextmanager
    def inside(self, module: nn.Module) -> Iterator[None]:
        self._inside.append(module)
        try:
            yield
        finally:
            self._inside.pop()

    @contextlib.contextmanager
    def call(self, kind: str, obstacle: str | None) -> Iterator[None]:
        """It counts for the innermost module that is part of the model: a loss layer may be made for one call."""
        before = self.operators.total()
        yield
        if not obstacle and self.operators.total() == before:
            obstacle = "there is no kernel for these arguments"
        if owners := [module for module in self._inside if module in self._names]:
            self.outcomes[self._names[owners[-1]], kind][obstacle] += 1

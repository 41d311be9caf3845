"""The kernels hold the values that a closure or a global had when the op was defined.

Forward mode and higher derivatives run the function, which reads them anew. If one has changed, those would be the
derivatives of other maths, so they are refused.
"""

from collections.abc import Sequence
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from fusedops._torch import forward_mode_enabled, without_dispatch_modes
from fusedops.fusing.compiler import Compiled
from fusedops.fusing.context import names_in

_NOT_FOLLOWED = ("torch", "fusedops", "numpy", "math")


class Captured:
    """Tracing takes milliseconds, so the function is traced again only once a value that it names has changed."""

    def __init__(self, function: Any, compiled: Compiled) -> None:
        self._function, self._compiled = function, compiled
        self._values = values_of(function)

    def require_unchanged(self) -> None:
        if torch.compiler.is_dynamo_compiling() or (values := values_of(self._function)) == self._values:
            return
        with without_dispatch_modes(), forward_mode_enabled():
            is_same = self._compiled.is_of(self._function)
        if not is_same:
            raise RuntimeError(
                f"{self._compiled.signature.meta.name}: a closure or a global of its function has changed since fuse "
                "compiled it, so this derivative would not match its values. Make the number an attribute, or define "
                "the op again"
            )
        self._values = values


def values_of(function: Any) -> list[Any]:
    """The plain values and the functions that its code, and its helpers' code, reach by name."""
    values: list[Any] = []
    seen: set[int] = set()

    def visit(value: Any, names: Sequence[str]) -> None:
        if value is None or isinstance(value, int | float | str | torch.dtype):
            values.append(value)
        elif id(value) not in seen and not isinstance(value, torch.Tensor):
            seen.add(id(value))
            if isinstance(value, FunctionType | MethodType):
                names = names_in(getattr(value, "__code__", None))
            if callable(value):
                values.append(id(value))
            for part in _parts(value, names):
                visit(part, names)

    visit(function, ())
    return values


def _parts(value: Any, names: Sequence[str]) -> list[Any]:
    if isinstance(value, tuple | list | dict):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType | ModuleType):
        scope = value.__globals__ if isinstance(value, FunctionType) else vars(value)
        if str(scope.get("__name__")).partition(".")[0] in _NOT_FOLLOWED:
            return []
        parts = [scope.get(name) for name in names]
        for cell in value.__closure__ or () if isinstance(value, FunctionType) else ():
            with suppress(ValueError):  # it is not assigned yet
                parts.append(cell.cell_contents)
        return parts
    return [
        scope[name] for scope in (getattr(value, "__dict__", {}), vars(type(value))) for name in names if name in scope
    ]

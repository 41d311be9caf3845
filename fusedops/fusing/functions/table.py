"""Which implementation answers which of torch's functions. Each takes its parameters under torch's names."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

# With the name under which each call is recorded.
FUNCTIONS: dict[Any, tuple[str, Callable[..., Any]]] = {}
METHODS: dict[str, tuple[str, Callable[..., Any]]] = {}

_MODULES = {"torch": torch, "F": torch.nn.functional, "special": torch.special, "linalg": torch.linalg}


def implements(names: str, recorded_as: str = "") -> Callable[[F], F]:
    """A plain name means whichever of torch, torch.nn.functional and Tensor have it. "Tensor.where" means just that.

    A call goes into the op's digest under the first name, or `recorded_as`, so that name may never change.
    """

    def register(function: F) -> F:
        entry = recorded_as or names.split()[0], function
        for name in names.split():
            owner, _, name = name.rpartition(".")
            for module in [owner] if owner else ["torch", "F", "Tensor"]:
                if module == "Tensor":
                    if hasattr(torch.Tensor, name):
                        METHODS[name] = FUNCTIONS[getattr(torch.Tensor, name)] = entry
                elif hasattr(_MODULES[module], name):
                    FUNCTIONS[getattr(_MODULES[module], name)] = entry
        return function

    return register

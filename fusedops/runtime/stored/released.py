"""Opens what earlier releases stored."""

import pkgutil
import sys
import types
from typing import Any

# A pickle names a class or a function by its module. For each module that is gone: where its names are now.
MOVED = {
    "fusedops.runtime.operator": {"Ops": "fusedops.runtime.calling.operator:OpLibrary"},
    "fusedops.runtime.pickling": {"restore": "fusedops.runtime.loading.pickling:restore"},
}

# Stored programs name a built-in's ops by the digest of its manifest. A manifest whose ops have kept their schemas, and
# their result for every call that they took before, keeps its released name: from its own digest to that one.
WIDENED_MANIFESTS = {
    "546e9b5278b533d7": "779785bf7bd9d9c8",  # dropout
    "b63aa7dfa0b23ca7": "c284d41343d96a7a",  # feedforward
    "cd4758fec5bf83dd": "b7b936cca2108976",  # gated_feedforward
    "a238ef3646c68ba8": "c85d4ac28bb85edc",  # sdpa
}


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(MOVED[self.__name__][name])


def register_moved_modules() -> None:
    """Unpickling imports `fusedops` before it looks for one of these, and then finds it in `sys.modules`."""
    sys.modules.update({name: _MovedModule(name) for name in MOVED})

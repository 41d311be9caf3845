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


class _MovedModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(MOVED[self.__name__][name])


def register_moved_modules() -> None:
    """Unpickling imports `fusedops` before it looks for one of these, and then finds it in `sys.modules`."""
    sys.modules.update({name: _MovedModule(name) for name in MOVED})

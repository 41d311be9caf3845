"""Gives a built-in operator its kernels on the first real call: found or built, and on a GPU proved."""

import json
import sys
from pathlib import Path

import torch

from fusedops._forking import no_fork
from fusedops.build import BuildError, backends, cache
from fusedops.build.backends import Backend
from fusedops.ops import _sources
from fusedops.ops._proof import Proofs
from fusedops.runtime.calling.operator import OpLibrary
from fusedops.runtime.loading.lazy import Kernels, LazyLibrary, Operators, manifest_of
from fusedops.runtime.stored.binary import Binary, open_binary

LIBRARY = "fusedops"

_builtins: dict[str, "_Builtin"] = {}
_selected: dict[str, Backend] = {}  # by the device of the tensors


class _Builtin(LazyLibrary):
    def __init__(self, name: str) -> None:
        self.name = name
        self.bound: set[str] = set()  # the device types whose kernels the public operators have
        self._loaded: dict[str, _Loaded] = {}
        manifest = json.loads(_sources.manifest_path(name).read_bytes())
        devices = {"cpu", "cuda"} if name in _sources.operator_names("cuda") else {"cpu"}
        super().__init__(LIBRARY, manifest, devices)

    def provide(self, device: torch.device) -> Operators:
        """The operators that run on `device`: the public ones, once the kernels have passed on every visible GPU."""
        if device.type in self.bound:
            return self.operators
        if device.type not in self._loaded:
            backend = self._backend(device.type)
            path = library_path(self.name, backend)  # threads share a build through the cache's lock
            if fault := why_unusable(path):
                raise BuildError(f"{fault}\nIf another machine built it, run `python -m fusedops cache clear`.")
            with no_fork:
                if device.type not in self._loaded:
                    self._loaded[device.type] = _Loaded(self, open_binary(path), backend)
        library = self._loaded[device.type]
        if device in library.gpus:
            library.proofs.require(library.gpus[device], device)
        if not all(map(library.proofs.has_passed, library.gpus.values())):
            return library.private_operators()
        with no_fork:
            if device.type not in self.bound:
                library.kernels.bind(self.operators)
                self.bound.add(device.type)
        return self.operators

    def unbind(self, device_type: str) -> None:
        self.bound.discard(device_type)
        if library := self._loaded.pop(device_type, None):
            library.kernels.unbind()

    def _backend(self, device_type: str) -> Backend:
        """Beside the emulator, whose tensors are the CPU's, an operator with no CUDA kernels runs its CPU ones."""
        if device_type not in self.devices:
            raise BuildError(f"{self.name} has no kernels for {device_type}")
        backend = backend_for(device_type)
        return backend if backend.device in self.devices else backends.default_backend(device_type)


class _Loaded:
    """A built-in's kernels for one back end."""

    def __init__(self, owner: _Builtin, binary: Binary, backend: Backend) -> None:
        if manifest_of(binary) != owner.manifest:
            raise BuildError(f"{owner.name}'s manifest is out of date: run scripts/update_manifests.py")
        self._owner = owner
        self.kernels = Kernels(binary, backend.device, backend.tensor_device)
        self.gpus = backend.gpus()
        self.proofs = Proofs(owner.name, binary.digest, self.private_operators)

    def private_operators(self) -> Operators:
        with no_fork:
            self.kernels.bind(self._owner.twins)
        return self._owner.twins


def backend_for(device_type: str) -> Backend:
    return _selected.get(device_type) or backends.default_backend(device_type)


def builtin(name: str) -> OpLibrary:
    _builtins[name] = _Builtin(name)
    return OpLibrary(LIBRARY, None, _builtins[name].operators)


def library_path(name: str, backend: Backend) -> Path:
    """The wheel's library if it has one that links here, and otherwise one compiled for this machine."""
    prebuilt = _sources.find_prebuilt(name, backend)
    fault = why_unusable(prebuilt) if prebuilt and backend.can_be_opened() else None
    if prebuilt and not fault:
        return prebuilt
    cause = f"\nThe prebuilt library cannot be used: {fault}" if fault else ""
    notice = f"fusedops: compiling {name} for {backend.name}; this happens once{cause}"
    try:
        return cache.build(_sources.recipe_for(name, backend), on_compile=lambda: print(notice, file=sys.stderr))
    except BuildError as error:
        raise BuildError(
            f"{error}{cause}\nTo run unfused torch code instead, set FUSEDOPS_USE_FORMULA={backend.device}."
        ) from None


def why_unusable(library: Path) -> str | None:
    """A library from another machine may need a newer glibc or libstdc++ than this one has."""
    try:
        with no_fork:
            open_binary(library)
    except (OSError, ValueError) as error:
        return str(error)
    return None


def select_backend(backend: Backend) -> None:
    """Run later calls on `backend`. For tests and benchmarks: no other thread may be calling an operator."""
    with no_fork:
        if _selected.get(backend.tensor_device) != backend:
            _selected[backend.tensor_device] = backend
            for each in _builtins.values():
                each.unbind(backend.tensor_device)

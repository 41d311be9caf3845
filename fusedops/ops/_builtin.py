"""Registers a built-in operator from its manifest, and binds its kernels on the first real call.

The declarations must exist before anything is compiled: a first call may come under torch.compile, or from an
exported program.
"""

import functools
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import torch

from fusedops._forking import no_fork
from fusedops._version import __version__
from fusedops.build import BuildError, cache
from fusedops.meta.parse import parse_library
from fusedops.meta.statements import Statement, merge_statements
from fusedops.ops import _sources
from fusedops.ops._proof import Proofs
from fusedops.ops._sources import Backend
from fusedops.runtime import public_op
from fusedops.runtime.binary import Binary, open_binary
from fusedops.runtime.kernel_op import KernelOp
from fusedops.runtime.operator import Operator, Ops
from fusedops.runtime.registration import DISPATCH_KEYS, KernelProvider, bind_kernels, register_kernel_ops
from fusedops.runtime.torch_private import OpOverload

LIBRARY = "fusedops"

_builtins: dict[str, "_Builtin"] = {}
_selected: dict[str, Backend] = {}  # by the device of the tensors


class _Builtin:
    def __init__(self, name: str) -> None:
        self.name = name
        self.manifest = json.loads(_sources.manifest_path(name).read_bytes())
        self.bound: set[str] = set()  # the device types whose kernels the public operators have
        self._loaded: dict[str, _Library] = {}
        self._digest = hashlib.sha256(json.dumps(self.manifest).encode()).hexdigest()[:16]
        self.operators = self.register(f"_{LIBRARY}", self._find_kernel)
        for operator in self.operators.values():
            public_op.publish(LIBRARY, operator)

    def provide(self, device: torch.device) -> dict[str, Operator]:
        """The operators that run on `device`: the public ones, once the kernels have passed on every visible GPU."""
        if device.type in self.bound:
            return self.operators
        if device.type not in self._loaded:
            backend = backend_for(device.type)
            path = library_path(self.name, backend)  # threads share a build through the cache's lock
            with no_fork:
                if device.type not in self._loaded:
                    self._loaded[device.type] = _Library(self, open_binary(path), backend)
        library = self._loaded[device.type]
        if device in library.gpus:
            library.proofs.require(library.gpus[device], device)
        if not all(map(library.proofs.has_passed, library.gpus.values())):
            return library.private_operators()
        with no_fork:
            if device.type not in self.bound:
                library.bind(self.operators)
                self.bound.add(device.type)
        return self.operators

    def register(self, namespace: str, provider: KernelProvider | None) -> dict[str, Operator]:
        statements = [Statement(entry["kind"], entry["name"], fields=entry["fields"]) for entry in self.manifest]
        kernels = {
            op_name: register_kernel_ops(meta, f"{namespace}_{op_name}_{self._digest}", provider)
            for op_name, meta in parse_library(statements).items()
        }
        version = f"{__version__}-{self._digest}"
        return {name: Operator(LIBRARY, kernel, version) for name, kernel in kernels.items()}

    def unbind(self, device_type: str) -> None:
        self.bound.discard(device_type)
        if library := self._loaded.pop(device_type, None):
            library.unbind()

    @functools.cached_property
    def twins(self) -> dict[str, Operator]:
        """The same operators under other names, through which kernels are called before they are proved."""
        return self.register(f"_{LIBRARY}_unproved", None)

    def _find_kernel(self, wanted: KernelOp, device: torch.device) -> OpOverload | None:
        if device.type not in DISPATCH_KEYS:
            return None
        kernels = self.provide(device)[wanted.meta.name].kernel.chain()
        return kernels[wanted.meta.order].with_kernels


class _Library:
    """A built-in's kernels for one back end."""

    def __init__(self, owner: _Builtin, binary: Binary, backend: Backend) -> None:
        if manifest_of(binary) != owner.manifest:
            raise BuildError(f"{owner.name}'s manifest is out of date: run scripts/update_manifests.py")
        self._declarations = parse_library(binary.statements)
        for meta in (op for forward in self._declarations.values() for op in forward.chain()):
            if not any(kernel.device == backend.device for kernel in meta.kernels):
                raise BuildError(f"{meta.title} has no {backend.device} kernel")
        self._owner = owner
        self._binary = binary
        self._keys = {backend.device: DISPATCH_KEYS[backend.tensor_device]}
        self._handles: dict[Operator, list[int]] = {}
        self.gpus = backend.gpus()
        self.proofs = Proofs(owner.name, binary.digest, self.private_operators)

    def private_operators(self) -> dict[str, Operator]:
        with no_fork:
            self.bind(self._owner.twins)
        return self._owner.twins

    def bind(self, operators: dict[str, Operator]) -> None:
        for name, operator in operators.items():
            if operator not in self._handles:
                meta = self._declarations[name]
                self._handles[operator] = bind_kernels(operator.kernel, meta, self._binary, self._keys)

    def unbind(self) -> None:
        for handles in self._handles.values():
            for handle in handles:
                self._binary.unbind(handle)


def backend_for(device_type: str) -> Backend:
    return _selected.get(device_type) or _sources.default_backend(device_type)


def builtin(name: str) -> Ops:
    _builtins[name] = _Builtin(name)
    return Ops(LIBRARY, None, _builtins[name].operators)


def library_path(name: str, backend: Backend) -> Path:
    """The wheel's library if it has one, and otherwise one compiled for this machine."""
    if prebuilt := _sources.find_prebuilt(name, backend):
        return prebuilt
    notice = f"fusedops: compiling {name} for {backend.name}; this happens once"
    try:
        return cache.build(_sources.recipe_for(name, backend), on_compile=lambda: print(notice, file=sys.stderr))
    except BuildError as error:
        raise BuildError(
            f"{error}\nTo run unfused torch code instead, set FUSEDOPS_USE_FORMULA={backend.device}."
        ) from None


def manifest_of(binary: Binary) -> list[dict[str, Any]]:
    """A library's declarations, without what differs between back ends."""
    merged = merge_statements(binary.statements)
    return [{"kind": kind, "name": name, "fields": merged[kind, name].fields} for kind, name in sorted(merged)]


def select_backend(backend: Backend) -> None:
    """Run later calls on `backend`. For tests and benchmarks: no other thread may be calling an operator."""
    with no_fork:
        if _selected.get(backend.tensor_device) != backend:
            _selected[backend.tensor_device] = backend
            for each in _builtins.values():
                each.unbind(backend.tensor_device)

"""Operators that are registered from a manifest before their library exists, and get its kernels later.

A first call may come under torch.compile, or from an exported program, and neither can wait for a declaration.
"""

import abc
import functools
import hashlib
import json
from typing import Any

import torch

from fusedops._torch import OpOverload
from fusedops._version import __version__
from fusedops.meta import DeclarationError
from fusedops.meta.parse import parse_library
from fusedops.meta.statements import Statement, merge_statements
from fusedops.runtime.calling.kernel_op import KernelOp
from fusedops.runtime.calling.operator import LoadedOperator
from fusedops.runtime.loading import public_op
from fusedops.runtime.loading.registration import DISPATCH_KEYS, KernelProvider, bind_kernels, register_kernel_ops
from fusedops.runtime.stored.binary import Binary
from fusedops.runtime.stored.released import WIDENED_MANIFESTS

Manifest = list[dict[str, Any]]
Operators = dict[str, LoadedOperator]


def manifest_of(binary: Binary) -> Manifest:
    """A library's declarations, without what differs between back ends."""
    merged = merge_statements(binary.statements)
    return [{"kind": kind, "name": name, "fields": merged[kind, name].fields} for kind, name in sorted(merged)]


class LazyLibrary(abc.ABC):
    """`devices` are the device types for which it can provide kernels."""

    def __init__(self, name: str, manifest: Manifest, devices: set[str]) -> None:
        self.manifest = manifest
        self.devices = devices
        self._name = name
        self._digest = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()[:16]
        self.operators = self._register(f"_{name}", self._find_kernel)
        for operator in self.operators.values():
            public_op.publish(name, operator)

    @abc.abstractmethod
    def provide(self, device: torch.device) -> Operators:
        """Called by a call that finds no kernel. Binds some, and returns the operators that have them."""

    @functools.cached_property
    def twins(self) -> Operators:
        """The same operators under other names, through which kernels can be tried before the public ones get them."""
        return self._register(f"_{self._name}_unproved", None)

    def _register(self, namespace: str, provider: KernelProvider | None) -> Operators:
        statements = [Statement(entry["kind"], entry["name"], fields=entry["fields"]) for entry in self.manifest]
        released = WIDENED_MANIFESTS.get(self._digest, self._digest)
        kernels = {
            op_name: register_kernel_ops(meta, f"{namespace}_{op_name}_{released}", provider)
            for op_name, meta in parse_library(statements).items()
        }
        for kernel in (each for forward in kernels.values() for each in forward.chain()):
            kernel.devices = self.devices
        version = f"{__version__}-{self._digest}"
        return {name: LoadedOperator(self._name, kernel, version) for name, kernel in kernels.items()}

    def _find_kernel(self, wanted: KernelOp, device: torch.device) -> OpOverload | None:
        if device.type not in self.devices:
            return None
        kernels = self.provide(device)[wanted.meta.name].kernel.chain()
        return kernels[wanted.meta.order].with_kernels


class Kernels:
    """Those that a binary has for `device`, to be called on tensors of `tensor_device`."""

    def __init__(self, binary: Binary, device: str, tensor_device: str) -> None:
        self._declarations = parse_library(binary.statements)
        for meta in (op for forward in self._declarations.values() for op in forward.chain()):
            if not any(kernel.device == device for kernel in meta.kernels):
                raise DeclarationError(f"{meta.title} has no {device} kernel")
        self._binary = binary
        self._keys = {device: DISPATCH_KEYS[tensor_device]}
        self._handles: dict[LoadedOperator, list[int]] = {}

    def bind(self, operators: Operators) -> None:
        for name, operator in operators.items():
            if operator not in self._handles:
                meta = self._declarations[name]
                self._handles[operator] = bind_kernels(operator.kernel, meta, self._binary, self._keys)

    def unbind(self) -> None:
        while self._handles:
            for handle in self._handles.popitem()[1]:
                self._binary.unbind(handle)

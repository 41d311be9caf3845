"""Registers an operator's kernel ops with everything but their kernels, and then binds those."""

from collections.abc import Callable
from typing import Any

import torch

from fusedops._torch import OpOverload
from fusedops.meta import OpMeta
from fusedops.runtime.autograd.elementwise import join_family
from fusedops.runtime.autograd.function import AutogradKernel
from fusedops.runtime.calling.autocast import AUTOCAST_KEYS, autocast_kernel
from fusedops.runtime.calling.inplace import autograd_kernel, resolving_kernel, version_bumping_kernel
from fusedops.runtime.calling.kernel_op import KernelOp
from fusedops.runtime.calling.tensor_checks import check_dense
from fusedops.runtime.calling.values import tensors_of
from fusedops.runtime.calling.vmap import legacy_vmap_kernel, vmap_rule
from fusedops.runtime.loading.check_plan import encode_checks
from fusedops.runtime.stored.binary import Binary

DISPATCH_KEYS = {"cpu": "CPU", "cuda": "CUDA"}

# Called where an op has no kernel bound for a device. Returns the op to call in its place, which may be itself.
KernelProvider = Callable[[KernelOp, torch.device], OpOverload | None]

# A Library unregisters its ops when collected, and recorded graphs may call them at any time.
_libraries: list[torch.library.Library] = []


def new_library(namespace: str) -> torch.library.Library:
    _libraries.append(torch.library.Library(namespace, "FRAGMENT"))
    return _libraries[-1]


def register_kernel_ops(meta: OpMeta, namespace: str, provider: KernelProvider | None) -> KernelOp:
    library = new_library(namespace)
    forward = KernelOp(meta, library)
    for kernel in forward.family() if provider else ():
        kernel.devices = set(DISPATCH_KEYS)
    for kernel in forward.family():
        autograd = AutogradKernel(kernel)
        library.impl(kernel.op, autograd.from_dispatcher, "Autograd", with_keyset=True)
        kernel.call, kernel.short_way_to_record = autograd.from_python, autograd.short_way
        library.impl(kernel.with_kernels, _no_kernel(kernel, provider), "CompositeExplicitAutograd")
        torch.library.register_fake(kernel.op, kernel.fake, lib=library)
        torch.library.register_vmap(kernel.op, vmap_rule(kernel), lib=library)
        library.impl(kernel.op, legacy_vmap_kernel(kernel), "Batched")
        for device_type, key in AUTOCAST_KEYS.items():
            for op in filter(None, (kernel.op, kernel.mutating)):
                library.impl(op, autocast_kernel(kernel.meta, op, device_type), key)
        if kernel.mutating:
            library.impl(kernel.op, kernel.run_on_copies, "CompositeExplicitAutograd")
            library.impl(kernel.mutating, autograd_kernel(kernel), "Autograd", with_keyset=True)
            library.impl(kernel.mutating, version_bumping_kernel(kernel), "ADInplaceOrView", with_keyset=True)
            for key in ("Conjugate", "Negative"):
                library.impl(kernel.mutating, resolving_kernel(kernel), key)
            torch.library.register_fake(kernel.mutating, kernel.fake_mutating, lib=library)
    if forward.mapped:
        join_family(forward)
    return forward


def bind_kernels(forward: KernelOp, meta: OpMeta, binary: Binary, keys: dict[str, str]) -> list[int]:
    """Bind the kernels that `meta` lists, each device's at `keys[device]`. Returns handles for `binary.unbind`."""
    return [
        binary.bind(kernel.index, op.with_kernels.name(), keys[kernel.device], encode_checks(declared))
        for op, declared in zip(forward.family(), meta.family(), strict=True)
        for kernel in declared.kernels
        if kernel.device in keys
    ]


def _no_kernel(kernel: KernelOp, provider: KernelProvider | None) -> Callable[..., Any]:
    """Reached when the dispatcher has no C++ kernel for the inputs' device or layout."""
    meta = kernel.meta

    def run(*args: Any) -> Any:
        check_dense(meta, args)
        tensors = [tensor for value in kernel.convention.inputs(args) for tensor in tensors_of(value)]
        if not tensors:
            raise ValueError(f"{meta.title}: `{meta.inputs[0].name}` holds no tensor, and an op needs at least one")
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))
        if python_kernel := kernel.python_kernels.get(device.type):
            return python_kernel.run(args, device)
        if provider and (op := provider(kernel, device)) is not None:
            return op(*args)
        available = " and ".join(sorted(kernel.devices)) or "no device"
        raise NotImplementedError(f"{meta.title} has no kernel for {device.type}; it was built for {available}")

    return run

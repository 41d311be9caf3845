"""Binds a plugin's kernels behind the checks that Python must make for it: of writes, and in format 1 of storage."""

from collections.abc import Callable
from typing import Any

from fusedops import _torch
from fusedops.meta import OpMeta
from fusedops.runtime.calling.kernel_op import KernelOp
from fusedops.runtime.calling.tensor_checks import check_storage, check_writable, is_plainly_intact
from fusedops.runtime.calling.values import flatten
from fusedops.runtime.loading.check_plan import encode_checks
from fusedops.runtime.loading.registration import DISPATCH_KEYS, bind_kernels, new_library
from fusedops.runtime.stored.binary import Binary
from fusedops.runtime.stored.released import with_format_3_dtypes


def bind_plugin(forward: KernelOp, meta: OpMeta, binary: Binary | None) -> Callable[[], None]:
    """Returns a function that undoes it. An op that is all Python has no binary, and gets the checks alone."""
    handles = bind_kernels(forward, meta, binary, DISPATCH_KEYS) if binary else []
    checks = new_library(forward.op.namespace)
    for kernel in _checked_kernels(forward, binary):
        # This key is the last before the C++ kernel, and no mode or compiled code skips it.
        checks.impl(kernel.with_kernels, _checking_kernel(kernel, binary), "BackendSelect", with_keyset=True)

    def unbind() -> None:
        _torch.unregister(checks)
        for handle in handles:
            assert binary
            binary.unbind(handle)

    return unbind


def bind_as_format_3(forward: KernelOp, current: KernelOp) -> Callable[[], None]:
    """For the programs that were stored with such a build of a Scan. Returns a function that undoes it."""
    library = new_library(forward.op.namespace)
    for old, new in zip(forward.family(), current.family(), strict=True):
        for key in DISPATCH_KEYS.values():
            library.impl(old.op, with_format_3_dtypes(old.meta, new.meta, new.call_below_autograd), key)
    return lambda: _torch.unregister(library)


def add_short_cuts(forward: KernelOp, binary: Binary) -> None:
    """A kernel written in Python doubles the cost of a small call. A caller in Python can check for itself instead."""
    for kernel in _checked_kernels(forward, binary):
        unchecked = _bind_unchecked(kernel, binary)
        if binary.format == 1:
            unchecked = _after_checking_storage(kernel, unchecked)
        if kernel.mutating:
            kernel.mutate_unchecked = unchecked
        else:
            kernel.call_below_autograd = unchecked


def _checked_kernels(forward: KernelOp, binary: Binary | None) -> list[KernelOp]:
    return [kernel for kernel in forward.chain() if kernel.mutating or (binary and binary.format == 1)]


def _checking_kernel(kernel: KernelOp, binary: Binary | None) -> Callable[..., Any]:
    meta, op = kernel.meta, kernel.with_kernels

    def run(keys: Any, *args: Any) -> Any:
        if binary and binary.format == 1:
            check_storage(meta, args)
        if meta.inplace:
            check_writable(meta, args)
        return op.redispatch(keys & _torch.AFTER_BACKEND_SELECT, *args)

    return run


def _bind_unchecked(kernel: KernelOp, binary: Binary) -> Callable[..., Any]:
    """An op with the C++ kernels alone. What they cannot take goes the long way."""
    library = new_library(f"{kernel.op.namespace}_unchecked")
    op = kernel.define(library, mutating=bool(kernel.mutating))
    for key in ("CompositeExplicitAutograd", "Conjugate", "Negative"):
        library.impl(op, kernel.with_kernels, key)
    for each in kernel.meta.kernels:
        binary.bind(each.index, op.name(), DISPATCH_KEYS[each.device], encode_checks(kernel.meta))
    return _torch.boxed_caller(op)


def _after_checking_storage(kernel: KernelOp, call: Callable[..., Any]) -> Callable[..., Any]:
    count, has_lists = kernel.convention.input_count, kernel.has_lists

    def run(*args: Any) -> Any:
        if not is_plainly_intact(flatten(args[:count])[0] if has_lists else args[:count]):
            check_storage(kernel.meta, args)
        return call(*args)

    return run

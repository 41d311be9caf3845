"""Calls an in-place operator as torch's own in-place ops behave."""

from collections.abc import Sequence
from typing import Any

import torch

from fusedops import _torch
from fusedops.runtime.calling.kernel_op import KernelOp, contiguous_copy
from fusedops.runtime.calling.tensor_checks import check_storage, check_writable
from fusedops.runtime.calling.values import Value, as_result, flatten, map_tensors, tensors_of


def call_in_place(kernel: KernelOp, args: Sequence[Any]) -> list[Value]:
    """One value for each output; the in-place ones are left for the caller to fill in."""
    assert kernel.mutating
    meta = kernel.meta
    # torch.compile cannot functionalize an op that both mutates and returns a list.
    if _is_differentiated(kernel, args) or any(slot.is_list for slot in meta.returned_outputs):
        return _through_copies(kernel, args)
    if _torch.nothing_precedes_autograd(flatten(kernel.convention.inputs(args))[0]):
        check_writable(meta, args)
        _bump_versions(kernel, args)
        with _torch.below_autograd():
            result = kernel.mutate_unchecked(*args)
    else:
        # Compiled code may hand the kernel copies, which would hide what the originals share.
        if not torch.compiler.is_dynamo_compiling() and _torch.is_tracing():
            check_writable(meta, args)
        result = kernel.mutating(*args)
    returned = kernel.returned_by_name(result)
    return [returned.get(slot.name) for slot in meta.outputs]


def autograd_kernel(kernel: KernelOp) -> Any:
    """The mutating op's. A program that was traced without gradients names that op, and may be trained later."""
    meta, op = kernel.meta, kernel.mutating
    assert op

    def run(keys: Any, *args: Any) -> Any:
        if not (_is_recording(args) or kernel.may_have_tangents()):
            with _torch.skipping_autograd():
                return op.redispatch(keys & _torch.FROM_VERSION_BUMP, *args)
        pairs = zip(meta.outputs, _through_copies(kernel, args), strict=True)
        return as_result([value for slot, value in pairs if slot in meta.returned_outputs])

    return run


def _is_recording(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in flatten(args)[0])


def _is_differentiated(kernel: KernelOp, args: Sequence[Any]) -> bool:
    return _is_recording(args) or _torch.transforms_active() or kernel.may_have_tangents()


def _through_copies(kernel: KernelOp, args: Sequence[Any]) -> list[Value]:
    meta = kernel.meta
    if not torch.compiler.is_dynamo_compiling():
        check_storage(meta, args)
        check_writable(meta, args, recording=_is_recording(args))
    # ctx.mark_dirty gives a wrong gradient for a compiled function's mutated input: work on copies, then copy_.
    read_later = {slot.name for slot in meta.grad.inputs} if meta.grad else set()
    read_later |= set(kernel.rule.reads) if kernel.rule else set()
    copied = list(args)
    for index in kernel.written:
        if meta.inputs[index].name in read_later:
            copied[index] = map_tensors(contiguous_copy, args[index])
    outputs = kernel.outputs(kernel.op(*copied))
    for slot, value in zip(meta.outputs, outputs, strict=True):
        if slot not in meta.returned_outputs:
            for target, result in zip(tensors_of(args[meta.mirrored_input(slot) or 0]), tensors_of(value), strict=True):
                target.copy_(result)
    return outputs


def resolving_kernel(kernel: KernelOp) -> Any:
    """For lazily negated or conjugated tensors. torch's fallback for them takes only mutating ops shaped as its own."""
    meta, op = kernel.meta, kernel.mutating
    assert op

    def run(*args: Any) -> Any:
        check_storage(meta, args)
        check_writable(meta, args)
        resolved = [map_tensors(lambda x: x.resolve_conj().resolve_neg(), arg) for arg in args[: len(meta.inputs)]]
        result = op(*resolved, *args[len(meta.inputs) :])
        for slot, given, used in zip(meta.inputs, args, resolved, strict=False):
            for target, source in zip(tensors_of(given), tensors_of(used), strict=True):
                if slot.name in meta.inplace and (target.is_conj() or target.is_neg()):
                    target.copy_(source)
        return result

    return run


def version_bumping_kernel(kernel: KernelOp) -> Any:
    """The mutating op's ADInplaceOrView kernel."""
    op = kernel.with_kernels

    def run(keys: Any, *args: Any) -> Any:
        _bump_versions(kernel, args)
        with _torch.below_autograd():
            return op.redispatch(keys & _torch.AFTER_AUTOGRAD, *args)

    return run


def _bump_versions(kernel: KernelOp, args: Sequence[Any]) -> None:
    torch.autograd.graph.increment_version([tensor for index in kernel.written for tensor in tensors_of(args[index])])

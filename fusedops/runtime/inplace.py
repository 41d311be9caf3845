"""Calls an in-place operator as torch's own in-place ops behave."""

from collections.abc import Sequence
from typing import Any

import torch

from fusedops.runtime import torch_private
from fusedops.runtime.kernel_op import KernelOp, contiguous_copy
from fusedops.runtime.values import Value, as_result, flatten, map_tensors, tensors_of


def call_in_place(kernel: KernelOp, args: list[Any]) -> list[Value]:
    """One value for each output; the in-place ones are left for the caller to fill in."""
    assert kernel.mutating
    meta = kernel.meta
    # torch.compile cannot functionalize an op that both mutates and returns a list.
    if _is_differentiated(args) or any(slot.is_list for slot in meta.returned_outputs):
        return _through_copies(kernel, args)
    returned = kernel.returned_by_name(kernel.mutating(*args))
    return [returned.get(slot.name) for slot in meta.outputs]


def autograd_kernel(kernel: KernelOp) -> Any:
    """The mutating op's. A program that was traced without gradients names that op, and may be trained later."""
    meta, op = kernel.meta, kernel.mutating
    assert op

    def run(keys: Any, *args: Any) -> Any:
        if not _is_recording(args):
            with torch_private.skipping_autograd():
                return op.redispatch(keys & torch_private.FROM_VERSION_BUMP, *args)
        pairs = zip(meta.outputs, _through_copies(kernel, args), strict=True)
        return as_result([value for slot, value in pairs if slot in meta.returned_outputs])

    return run


def _is_recording(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(tensor, "requires_grad", False) for tensor in flatten(args)[0])


def _is_differentiated(args: Sequence[Any]) -> bool:
    return _is_recording(args) or torch_private.transforms_active() or torch_private.forward_mode_active()


def _through_copies(kernel: KernelOp, args: Sequence[Any]) -> list[Value]:
    meta, recording = kernel.meta, _is_recording(args)
    written = [index for index, slot in enumerate(meta.inputs) if slot.name in meta.inplace]
    # ctx.mark_dirty gives a wrong gradient for a compiled function's mutated input: work on copies, then copy_.
    read_later = {slot.name for slot in meta.grad.inputs} if meta.grad else set()
    read_later |= set(kernel.rule.tensors) if kernel.rule else set()
    copied = list(args)
    for index in written:
        for tensor in tensors_of(args[index]):
            _check_writable(meta.name, meta.inputs[index].name, tensor, recording)
        if meta.inputs[index].name in read_later:
            copied[index] = map_tensors(contiguous_copy, args[index])
    outputs = kernel.outputs(kernel.op(*copied))
    for slot, value in zip(meta.outputs, outputs, strict=True):
        if slot not in meta.returned_outputs:
            for target, result in zip(tensors_of(args[meta.mirrored_input(slot) or 0]), tensors_of(value), strict=True):
                target.copy_(result)
    return outputs


def _check_writable(op: str, name: str, tensor: torch.Tensor, recording: bool) -> None:
    """What copy_ would refuse, before anything has been written."""
    base = torch_private.view_base(tensor)
    if recording and base.requires_grad and base.is_leaf:
        kind = "a leaf Variable" if base is tensor else "a view of a leaf Variable"
        raise RuntimeError(f"{op}: `{name}` is {kind} that requires grad, and cannot be used in an in-place operation")


def version_bumping_kernel(kernel: KernelOp) -> Any:
    """The mutating op's ADInplaceOrView kernel."""
    meta, op = kernel.meta, kernel.mutating
    assert op
    written = [index for index, slot in enumerate(meta.inputs) if slot.name in meta.inplace]

    def run(keys: Any, *args: Any) -> Any:
        torch.autograd.graph.increment_version([tensor for index in written for tensor in tensors_of(args[index])])
        with torch_private.below_autograd():
            return op.redispatch(keys & torch_private.AFTER_AUTOGRAD, *args)

    return run

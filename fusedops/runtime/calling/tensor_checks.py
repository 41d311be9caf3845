"""The checks of tensors that Python makes: those that the stable ABI cannot, and those that an old plugin lacks."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops import _torch
from fusedops.meta import OpMeta
from fusedops.runtime.calling.overlap import overlapping_pair, overlaps_itself
from fusedops.runtime.calling.values import is_differentiable, tensors_of


def check_dense(meta: OpMeta, args: Sequence[Any]) -> None:
    for slot, value in zip(meta.inputs, args, strict=False):
        for tensor in tensors_of(value):
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
                kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
                raise NotImplementedError(f"{meta.title}: `{slot.name}` must be a dense tensor, got a {kind} one")


def check_storage(meta: OpMeta, args: Sequence[Any]) -> None:
    """As include/fusedops/detail/call.h does. torch's own copies may crash on such a tensor, so this precedes them."""
    for slot, value in zip(meta.inputs, args, strict=False):
        for tensor in tensors_of(value):
            if not (_torch.has_address(tensor) and (size := tensor.nbytes)):
                continue
            if not tensor.is_contiguous():
                last = sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))
                size = (last + 1) * tensor.itemsize
            needed, held = size + tensor.storage_offset() * tensor.itemsize, tensor.untyped_storage().nbytes()
            if held < needed and not _torch.is_zero_tensor(tensor):
                raise RuntimeError(
                    f"{meta.title}: `{slot.name}` needs {needed} bytes of storage, but has {held}: its storage was "
                    "freed or shrunk"
                )


def is_plainly_intact(tensors: Iterable[Tensor | None]) -> bool:
    """The usual case of `check_storage`, in half its time."""
    try:
        for tensor in tensors:
            if tensor is not None and not (
                tensor.is_contiguous()
                and tensor.nbytes + tensor.storage_offset() * tensor.itemsize <= tensor.untyped_storage().nbytes()
            ):
                return False
    except RuntimeError:  # not a dense tensor
        return False
    return True


def check_writable(meta: OpMeta, args: Sequence[Any], *, recording: bool = False) -> None:
    """What torch's in-place ops refuse, and writes whose result would depend on their order, before any is made."""
    check_dense(meta, args)
    names, tensors = [], []
    for slot, value in zip(meta.inputs, args, strict=False):
        if slot.name in meta.inplace:
            for index, tensor in enumerate(tensors_of(value)):
                names.append(f"{slot.name}[{index}]" if slot.is_list else slot.name)
                tensors.append(_torch.without_transforms(tensor))
                if obstacle := (recording and _autograd_obstacle(tensor)) or _memory_obstacle(tensors[-1]):
                    raise RuntimeError(f"{meta.title}: `{names[-1]}` is written in place, but {obstacle}")
    if len(tensors) > 1 and (pair := overlapping_pair(tensors)):
        raise RuntimeError(
            f"{meta.title}: `{names[pair[0]]}` and `{names[pair[1]]}` are both written in place, but they share a "
            "memory location; clone() one of them"
        )


def _memory_obstacle(tensor: Tensor) -> str | None:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return "it is an inference tensor, which may be updated only in inference mode; clone() it"
    if _torch.is_zero_tensor(tensor):
        return "it is a ZeroTensor, which is immutable; clone() it"
    if overlaps_itself(tensor):
        return "several of its elements share one memory location; clone() it"
    return None


def _autograd_obstacle(tensor: Tensor) -> str | None:
    base = _torch.view_base(tensor)
    if base.requires_grad and base.is_leaf:
        return f"it is {'a' if base is tensor else 'a view of a'} leaf Variable that requires grad"
    if base is not tensor and is_differentiable(tensor) and not _torch.view_can_be_rebased(tensor):
        return "it is a view made without grad mode, or one of several from a single call such as unbind; clone() it"
    return None

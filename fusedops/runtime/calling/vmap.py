"""vmap for kernel ops: one call where the declaration says that is the same thing, and otherwise a loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops._torch import (
    add_legacy_batch,
    is_legacy_batched,
    is_transform_wrapper,
    remove_legacy_batch,
)
from fusedops.runtime.calling.infer import prefix_layouts
from fusedops.runtime.calling.kernel_op import KernelOp
from fusedops.runtime.calling.values import as_result, flatten, map_tensors, tensors_of

_LEGACY_LEVELS = 64


def vmap_rule(kernel: KernelOp) -> Callable[..., tuple[Any, Any]]:
    def rule(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        run = _in_one_call if _is_batchable(kernel, in_dims, args) else _in_the_twin_or_a_loop
        outputs = run(kernel, info.batch_size, in_dims, args)
        return as_result(outputs), as_result([map_tensors(lambda _: 0, value) for value in outputs])

    return rule


def legacy_vmap_kernel(kernel: KernelOp) -> Callable[..., Any]:
    """For torch's older vmap, which `is_grads_batched` and `jacobian(vectorize=True)` still use."""

    def run(*args: Any) -> Any:
        first = next(value for value in flatten(args)[0] if isinstance(value, Tensor) and is_legacy_batched(value))
        # A tensor does not tell its levels, but one that lacks a level takes the size that it is offered.
        sizes = ((level, remove_legacy_batch(first, level, 0, 0).shape[0]) for level in range(_LEGACY_LEVELS))
        level, size = next((level, size) for level, size in sizes if size)
        plain = [_with_dims(lambda tensor, _: remove_legacy_batch(tensor, level, size, 0), arg, None) for arg in args]
        in_dims = [[0] * len(arg) if isinstance(arg, list) else 0 for arg in args]
        outputs = _in_the_twin_or_a_loop(kernel, size, in_dims, plain)
        return as_result([map_tensors(lambda tensor: add_legacy_batch(tensor, 0, level), value) for value in outputs])

    return run


def _with_dims(function: Callable[[Tensor, int | None], Tensor], value: Any, dims: Any) -> Any:
    """Apply `function` to each tensor of an argument, and its mapped dimension."""
    if isinstance(value, Tensor):
        return function(value, dims)
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        return [function(item, dim) for item, dim in zip(value, dims or [None] * len(value), strict=True)]
    return value


def _is_batchable(kernel: KernelOp, in_dims: Sequence[Any], args: Sequence[Any]) -> bool:
    meta = kernel.meta
    if not meta.batched:
        return False
    batch_reaches_kernel = False
    for slot, value, dims in zip(meta.inputs, kernel.convention.inputs(args), in_dims, strict=False):
        mapped = any(dim is not None for dim in dims) if isinstance(dims, list) else dims is not None
        if (mapped and not slot.has_leading_ellipsis) or (value is not None and slot.name in meta.unbatched_by):
            return False
        batch_reaches_kernel |= mapped
    if _rule_may_be_differentiated(kernel, args):
        return False
    needs = kernel.convention.needs(args)
    needed = [slot for bit, slot in enumerate(meta.outputs) if needs >> bit & 1 or slot not in meta.returned_outputs]
    return batch_reaches_kernel and all(slot.has_leading_ellipsis for slot in needed)


def _rule_may_be_differentiated(kernel: KernelOp, args: Sequence[Any]) -> bool:
    """A rule is written for one sample, and an outer level would differentiate it on the whole batch."""
    rule_tensors = kernel.convention.rule_tensors(args)
    return any(x.requires_grad or is_transform_wrapper(x) or kernel.may_have_tangents() for x in rule_tensors)


def _in_the_twin_or_a_loop(kernel: KernelOp, batch_size: Any, in_dims: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """Every tensor of a Map's or a Scan's twin starts with the batch. The twin folds a further batch into that one."""
    twin = kernel.twin_for_vmap() if kernel.twin_for_vmap else None
    if twin is None or _rule_may_be_differentiated(kernel, args):
        return _in_a_loop(kernel, batch_size, in_dims, args)

    def batch_first(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    count = kernel.convention.input_count
    inputs = [_with_dims(batch_first, value, dim) for value, dim in zip(args[:count], in_dims, strict=False)]
    rest = (kernel.convention.with_layouts_and_no_rule(args, []) if kernel.meta.order else args)[count:]
    if twin is not kernel:
        return _only_needed(kernel, args, twin.op(*inputs, *rest))
    batches = next(tensor for tensor in inputs if tensor is not None).shape[:2]
    result = twin.op(*(map_tensors(lambda tensor: tensor.flatten(0, 1), value) for value in inputs), *rest)
    return [map_tensors(lambda x: x.unflatten(0, batches), value) for value in _only_needed(kernel, args, result)]


def _in_one_call(kernel: KernelOp, batch_size: Any, in_dims: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    batched = list(args)
    for index, slot in enumerate(kernel.meta.inputs):
        if slot.shape and (at := slot.shape.ellipsis_at) is not None:

            def add_batch(tensor: Tensor, dim: int | None, at: int = at) -> Tensor:
                if dim is not None:
                    return tensor.movedim(dim, 0)
                return tensor.unsqueeze(at).expand(*tensor.shape[:at], batch_size, *tensor.shape[at:])

            batched[index] = _with_dims(add_batch, args[index], in_dims[index])
    if kernel.meta.order:
        layouts = prefix_layouts(kernel.convention.layouts(args), batch_size)
        batched = list(kernel.convention.with_layouts_and_no_rule(batched, layouts))
    return _only_needed(kernel, args, kernel.op(*batched))


def _in_a_loop(kernel: KernelOp, batch_size: Any, in_dims: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    def sample(pick: Callable[[Tensor, int], Tensor]) -> list[Any]:
        return [
            _with_dims(lambda tensor, dim: tensor if dim is None else pick(tensor, dim), value, dims)
            for value, dims in zip(args, in_dims, strict=True)
        ]

    if batch_size == 0:
        outputs = kernel.outputs(kernel.fake(*sample(lambda x, dim: x.new_empty(x.shape[:dim] + x.shape[dim + 1 :]))))
        return [map_tensors(lambda tensor: tensor.new_empty(0, *tensor.shape), value) for value in outputs]

    samples = [
        _only_needed(kernel, args, kernel.op(*sample(lambda tensor, dim, index=index: tensor.select(dim, index))))  # type: ignore[misc]
        for index in range(batch_size)
    ]
    stacked: list[Any] = []
    for slot, values in zip(kernel.meta.outputs, zip(*samples, strict=True), strict=True):
        items = [torch.stack(items) for items in zip(*map(tensors_of, values), strict=True)]
        stacked.append(items if slot.is_list else items[0] if items else None)
    return stacked


def _only_needed(kernel: KernelOp, args: Sequence[Any], result: Any) -> list[Any]:
    """An outer level's autograd may have asked for Saved outputs that this level did not."""
    meta, needs = kernel.meta, kernel.convention.needs(args)
    return [
        value if needs >> bit & 1 or slot not in meta.returned_outputs else [] if slot.is_list else None
        for bit, (slot, value) in enumerate(zip(meta.outputs, kernel.outputs(result), strict=True))
    ]

"""The way from `ops.f(...)` to the kernel for a plain eager call, as one closure made for each operator.

On a small tensor each Python call costs a tenth of the kernel, so this makes as few as it can. It decides nothing:
a call with anything unusual about it, or with an argument of another type than the declared one, goes to
`LoadedOperator.call`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from fusedops._torch import autograd_is_skipped, is_intercepted, is_transform_wrapper, this_thread
from fusedops.runtime.calling.arguments import Binder, integer_limit
from fusedops.runtime.calling.kernel_op import KernelOp
from fusedops.runtime.calling.values import picker

Caller = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def eager_caller(kernel: KernelOp, binder: Binder, visible: list[int], general_call: Caller) -> Caller:
    """Does what `general_call` does, for as long as the operator's rule and formula stay as they are."""
    meta, short_way = kernel.meta, kernel.short_way_to_record()
    if not short_way or kernel.has_lists or kernel.mutating or any(attr.is_list for attr in meta.attrs):
        return general_call

    count, input_count, formula = len(binder.names), len(meta.inputs), kernel.formula
    arrange, tensors = binder.arrange, binder.tensors
    attrs: list[tuple[int, Any, bool, int]] = [
        (index, kind, attr.optional, integer_limit(attr) if kind is int else 0) for index, kind, attr in binder.attrs
    ]
    apply, kept_outputs = short_way
    needs = sum(1 << index for index in visible)
    tail = kernel.convention.forward_tail(needs)
    recorded_tail = kernel.convention.forward_tail(needs | kept_outputs)
    returns_all = len(visible) == len(meta.outputs)
    pick_visible = picker(visible)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_intercepted():
            return general_call(args, kwargs)
        values = args
        if (kwargs or len(args) != count) and len(values := arrange(args, kwargs)) != count:
            return general_call(args, kwargs)
        requires_grad = False
        for index, optional in tensors:
            value = values[index]
            if (type(value) is Tensor and not is_transform_wrapper(value)) or type(value) is Parameter:
                requires_grad = requires_grad or value.requires_grad
            elif value is not None or not optional:
                return general_call(args, kwargs)
        for index, kind, optional, limit in attrs:
            value = values[index]
            if (type(value) is not kind or (limit and not -limit <= value < limit)) and not (
                optional and value is None
            ):
                return general_call(args, kwargs)
        if formula and formula.replaces_kernel(values, kernel.devices):
            return general_call(args, kwargs)

        if requires_grad and is_grad_enabled() and not autograd_is_skipped():
            result = apply(values + recorded_tail, *values[:input_count])
        else:
            with this_thread.below_autograd:
                result = kernel.call_below_autograd(*values + tail)
        if returns_all:
            return result
        return result[visible[0]] if len(visible) == 1 else pick_visible(result)

    return call

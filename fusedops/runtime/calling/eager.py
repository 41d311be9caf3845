"""The way from `ops.f(...)` to the kernel for a plain eager call, as one closure made for each operator.

On a small tensor each Python call costs a tenth of the kernel, so this makes as few as it can. It decides nothing:
a call with anything unusual about it, or with types that it has not yet seen pass, goes to `LoadedOperator.call`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, dtype, is_grad_enabled
from torch.nn import Parameter

from fusedops._torch import (
    any_requires_grad,
    autograd_is_skipped,
    is_intercepted,
    is_transform_wrapper,
    this_thread,
)
from fusedops.runtime.calling.arguments import Binder
from fusedops.runtime.calling.kernel_op import KernelOp
from fusedops.runtime.calling.values import picker

Caller = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_PLAIN_TYPES = frozenset([Tensor, Parameter, type(None), bool, int, float, str, dtype])


def eager_caller(kernel: KernelOp, binder: Binder, visible: list[int], general_call: Caller) -> Caller:
    """Does what `general_call` does, for as long as the operator's rule and formula stay as they are."""
    meta, short_way = kernel.meta, kernel.short_way_to_record()
    if not short_way or kernel.has_lists or kernel.mutating or any(attr.is_list for attr in meta.attrs):
        return general_call

    count, input_count, formula = len(binder.names), len(meta.inputs), kernel.formula
    arrange, integer_limits = binder.arrange, binder.integer_limits
    apply, kept_outputs = short_way
    needs = sum(1 << index for index in visible)
    tail = kernel.convention.forward_tail(needs)
    recorded_tail = kernel.convention.forward_tail(needs | kept_outputs)
    returns_all = len(visible) == len(meta.outputs)
    pick_visible = picker(visible)
    # From the types of a call's arguments to the positions of those that torch.func might have wrapped.
    accepted: dict[tuple[type, ...], list[int]] = {}

    def accept(values: Sequence[Any]) -> None:
        types = tuple(map(type, values))
        if _PLAIN_TYPES.issuperset(types) and binder.takes_as_they_are(types):
            accepted[types] = [index for index, kind in enumerate(types) if kind is Tensor]

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_intercepted():
            return general_call(args, kwargs)
        values = arrange(args, kwargs) if kwargs or len(args) != count else args
        tensors_at = accepted.get(tuple(map(type, values)))
        if tensors_at is None:
            accept(values)
            return general_call(args, kwargs)
        for index in tensors_at:
            if is_transform_wrapper(values[index]):
                return general_call(args, kwargs)
        for index, limit in integer_limits:
            if not -limit <= (values[index] or 0) < limit:
                return general_call(args, kwargs)
        if formula and formula.replaces_kernel(values, kernel.devices):
            return general_call(args, kwargs)

        if is_grad_enabled() and any_requires_grad(*values) and not autograd_is_skipped():
            result = apply(values + recorded_tail, *values[:input_count])
        else:
            with this_thread.below_autograd:
                result = kernel.call_below_autograd(*values + tail)
        if returns_all:
            return result
        return result[visible[0]] if len(visible) == 1 else pick_visible(result)

    return call

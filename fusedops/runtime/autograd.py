"""The one autograd Function, applied from each kernel op's Autograd key.

There, and not around the op, it survives torch.export and is seen once by each level of torch.func's transforms.
This is most of the cost of a small call, so an op without lists is never flattened.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fusedops.runtime import torch_private
from fusedops.runtime.backward import Backward, Wiring, pending
from fusedops.runtime.differentiate import vjp
from fusedops.runtime.kernel_op import KernelOp
from fusedops.runtime.torch_private import (
    AFTER_AUTOGRAD,
    any_requires_grad,
    autograd_is_skipped,
    below_autograd,
    forward_mode_active,
    nothing_precedes_autograd,
    transforms_active,
    unwrap_if_dead,
)
from fusedops.runtime.values import Structure, as_result, flatten, spread, unflatten


class _Call:
    """What `apply` should not look into. `proceed` runs the op below autograd."""

    __slots__ = ("args", "output_structure", "proceed", "wiring")

    args: Sequence[Any]
    output_structure: Structure
    proceed: Callable[..., Any]
    wiring: Wiring


def _function_for(kernel: KernelOp) -> Any:
    meta, has_lists = kernel.meta, kernel.has_lists
    single_output = len(meta.outputs) == 1
    optional_list_outputs = [index for index, slot in enumerate(meta.outputs) if slot.is_list and slot.optional]

    def forward(ctx: Any, call: _Call, *flat_inputs: Any) -> Any:
        args, wiring = call.args, call.wiring
        with below_autograd():
            result = call.proceed(*args)
        outputs = [result] if single_output else list(result)
        ctx.set_materialize_grads(False)
        if has_lists:
            flat_outputs, ctx.output_structure = flatten(outputs)
            result, call.output_structure = tuple(flat_outputs), ctx.output_structure
        if meta.order and args[-1] and pending.rule:
            ctx.differentiate, ctx.rule = None, pending.rule
            ctx.save_for_backward(*flat_inputs)
            return result

        inputs = kernel.inputs(args) if has_lists else flat_inputs
        for index in optional_list_outputs:
            outputs[index] = outputs[index] or None
        kept: Any = map([*inputs, *outputs].__getitem__, wiring.kept)
        if has_lists:
            kept, ctx.kept_structure = flatten(kept)
            ctx.input_structure = flatten(inputs)[1]
        ctx.save_for_backward(*kept)
        ctx.differentiate = Backward(wiring, inputs, args[kernel.input_count : kernel.attrs_end], outputs)
        return result

    def backward(ctx: Any, *flat_upstream: Any) -> tuple[Any, ...]:
        flat_needs = ctx.needs_input_grad[1:]
        if all(gradient is None for gradient in flat_upstream):
            return (None,) * (1 + len(flat_needs))
        upstream = unflatten(flat_upstream, ctx.output_structure) if has_lists else list(flat_upstream)
        saved: list[Any] = [tensor if tensor is None else unwrap_if_dead(tensor) for tensor in ctx.saved_tensors]
        if ctx.differentiate is None:
            return (None, *vjp(ctx.rule, saved, flat_needs, upstream))
        if not has_lists:
            return (None, *ctx.differentiate(saved, upstream, flat_needs))

        for index in optional_list_outputs:
            upstream[index] = upstream[index] or None
        needs = [any(need) if isinstance(need, list) else need for need in unflatten(flat_needs, ctx.input_structure)]
        flat = spread(ctx.differentiate(unflatten(saved, ctx.kept_structure), upstream, needs), ctx.input_structure)
        return (None, *(gradient if need else None for gradient, need in zip(flat, flat_needs, strict=True)))

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"{meta.name} does not support forward-mode AD; use reverse mode (grad, vjp, jacrev)")

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    return type(meta.title.title().replace("_", ""), (torch_private.SingleLevelFunction,), methods)


class AutogradKernel:
    def __init__(self, kernel: KernelOp) -> None:
        self.kernel = kernel
        self.apply = _function_for(kernel).apply
        self.wiring = Wiring(kernel, None)

    def from_dispatcher(self, keys: Any, *args: Any) -> Any:
        proceed = partial(self.kernel.op.redispatch, keys & AFTER_AUTOGRAD)
        recording = torch.is_grad_enabled() and any_requires_grad(*args)
        if not recording and not forward_mode_active():
            with below_autograd():
                return proceed(*args)
        if not transforms_active():
            return self._record(proceed, args, recording)
        # This kernel sees one level of torch.func's transforms at a time.
        with torch_private.enable_single_level_autograd_function():
            return self._record(torch_private.seen_by_outer_levels(proceed), args, recording)

    def from_python(self, *args: Any) -> Any:
        """Where the dispatcher would only come straight back here, skip that trip: it doubles the cost of a call."""
        kernel = self.kernel
        inputs = args[: kernel.input_count]
        if not nothing_precedes_autograd(flatten(inputs)[0] if kernel.has_lists else inputs):
            return kernel.for_this_call().op(*args)
        if torch.is_grad_enabled() and any_requires_grad(*inputs) and not autograd_is_skipped():
            return self._record(kernel.call_below_autograd, args, True)
        with below_autograd():
            return kernel.call_below_autograd(*args)

    def _record(self, proceed: Callable[..., Any], args: Sequence[Any], recording: bool) -> Any:
        kernel, wiring = self.kernel, self.wiring
        if wiring.rule is not kernel.rule:
            wiring = self.wiring = Wiring(kernel, kernel.rule)
        flat_inputs = flatten(kernel.inputs(args))[0] if kernel.has_lists else args[: kernel.input_count]
        if kernel.meta.order:
            # Under a rule, the gradient flows to what the rule reads, and not to what the kernel reads.
            flat_inputs = args[-1] if args[-1] and pending.rule else flat_inputs
        elif recording and wiring.kept_outputs:
            args = list(args)
            args[kernel.needs_at] |= wiring.kept_outputs
        call = _Call()
        call.args, call.proceed, call.wiring = args, proceed, wiring
        result = self.apply(call, *flat_inputs)
        return as_result(unflatten(result, call.output_structure)) if kernel.has_lists else result

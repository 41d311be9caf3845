"""The one autograd Function, applied from each kernel op's Autograd key.

There, and not around the op, it survives torch.export and is seen once by each level of torch.func's transforms.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from fusedops.runtime import torch_private
from fusedops.runtime.backward import Backward, Wiring, pending, spread, through_rule
from fusedops.runtime.kernel_op import KernelOp
from fusedops.runtime.torch_private import AFTER_AUTOGRAD, any_requires_grad, below_autograd, forward_mode_active
from fusedops.runtime.values import as_result, flatten, unflatten


class _Call:
    """What `apply` should not look into, and the structure of the flat outputs that it returns."""

    __slots__ = ("args", "grad_enabled", "inputs", "keys", "structure", "wiring")

    def __init__(self, wiring: Wiring, keys: Any, args: list[Any], inputs: list[Any]) -> None:
        self.wiring = wiring
        self.keys = keys
        self.args = args
        self.inputs = inputs
        self.grad_enabled = torch.is_grad_enabled()
        self.structure: list[int | None] = []


def _function_for(kernel: KernelOp) -> Any:
    meta, op = kernel.meta, kernel.op
    optional_list_outputs = [index for index, slot in enumerate(meta.outputs) if slot.is_list and slot.optional]

    def forward(ctx: Any, call: _Call, *flat_inputs: Any) -> tuple[Any, ...]:
        nested = torch_private.transforms_active()
        with torch_private.outer_levels_recording(call.grad_enabled) if nested else nullcontext(), below_autograd():
            outputs = kernel.outputs(op.redispatch(call.keys & AFTER_AUTOGRAD, *call.args))
        flat_outputs, call.structure = flatten(outputs)
        ctx.set_materialize_grads(False)
        ctx.output_structure = call.structure
        ctx.rule = pending.rule if meta.order and call.args[-1] else None
        if ctx.rule:
            ctx.save_for_backward(*flat_inputs)
            return tuple(flat_outputs)
        for index in optional_list_outputs:
            outputs[index] = outputs[index] or None
        values = call.inputs + outputs
        kept, ctx.kept_structure = flatten([values[index] for index in call.wiring.kept])
        ctx.save_for_backward(*kept)
        ctx.input_structure = flatten(call.inputs)[1]
        ctx.differentiate = Backward(call.wiring, call.inputs, kernel.attrs(call.args), outputs)
        return tuple(flat_outputs)

    def backward(ctx: Any, *flat_upstream: Any) -> tuple[Any, ...]:
        flat_needs = ctx.needs_input_grad[1:]
        if all(gradient is None for gradient in flat_upstream):
            return (None,) * (1 + len(flat_needs))
        upstream = unflatten(flat_upstream, ctx.output_structure)
        saved: list[Any] = [
            tensor if tensor is None else torch_private.unwrap_if_dead(tensor) for tensor in ctx.saved_tensors
        ]
        if ctx.rule:
            return (None, *through_rule(ctx.rule, saved, flat_needs, upstream))
        for index in optional_list_outputs:
            upstream[index] = upstream[index] or None
        needs = [any(need) if isinstance(need, list) else need for need in unflatten(flat_needs, ctx.input_structure)]
        gradients = ctx.differentiate(unflatten(saved, ctx.kept_structure), upstream, needs)
        flat = spread(gradients, ctx.input_structure)
        return (None, *(gradient if need else None for gradient, need in zip(flat, flat_needs, strict=True)))

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"{meta.name} does not support forward-mode AD; use reverse mode (grad, vjp, jacrev)")

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    return type(meta.title.title().replace("_", ""), (torch_private.SingleLevelFunction,), methods)


def autograd_kernel(kernel: KernelOp) -> Callable[..., Any]:
    function, op, needs_at = _function_for(kernel), kernel.op, kernel.needs_at
    is_grad_op = kernel.meta.order > 0
    wiring = Wiring(kernel, None)

    def run(keys: Any, *args: Any) -> Any:
        nonlocal wiring
        recording = torch.is_grad_enabled() and any_requires_grad(*args)
        if not recording and not forward_mode_active():
            with below_autograd():
                return op.redispatch(keys & AFTER_AUTOGRAD, *args)
        if wiring.rule is not kernel.rule:
            wiring = Wiring(kernel, kernel.rule)
        call = _Call(wiring, keys, list(args), kernel.inputs(args))
        if recording and not is_grad_op:
            call.args[needs_at] |= wiring.kept_outputs
        # Under a rule, the gradient flows to what the rule reads, and not to what the kernel reads.
        differentiated = args[-1] if is_grad_op and args[-1] and pending.rule else flatten(call.inputs)[0]
        flat_outputs = torch_private.apply_at_this_level(function, call, *differentiated)
        return as_result(unflatten(flat_outputs, call.structure))

    return run

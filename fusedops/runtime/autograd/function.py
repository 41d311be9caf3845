"""An op's autograd Function, applied from its Autograd key.

There, and not around the op, it survives torch.export and is seen once by each level of torch.func's transforms.
It comes in two forms: one for any call, and a short one for plain eager calls of an op without lists.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fusedops import _torch
from fusedops._torch import (
    AFTER_AUTOGRAD,
    any_requires_grad,
    autograd_is_skipped,
    below_autograd,
    nothing_precedes_autograd,
    this_thread,
    transforms_active,
    unwrap_if_dead,
)
from fusedops.runtime.autograd import forward_mode
from fusedops.runtime.autograd.backward import NO_NOTES, Backward, zeros_later
from fusedops.runtime.calling.convention import RuleBehind
from fusedops.runtime.calling.differentiate import vjp
from fusedops.runtime.calling.kernel_op import KernelOp, Point, ShortWay
from fusedops.runtime.calling.values import Structure, as_result, flatten, map_tensors, spread, unflatten


def _function(kernel: KernelOp, *methods: Callable[..., Any]) -> Callable[..., Any]:
    # Under `backward()` in a compiled function, Dynamo would compile our Python piece by piece.
    body = {method.__name__: staticmethod(_torch.never_compiled_alone(method)) for method in methods}
    function: Any = type(kernel.meta.title.title().replace("_", ""), (_torch.SingleLevelFunction,), body)
    apply: Callable[..., Any] = function.apply
    return apply


def _short_function(kernel: KernelOp, way_back: Backward) -> Callable[..., Any]:
    """Takes a tuple of the op's arguments, and then its inputs again."""
    single_output, attrs_at = len(kernel.meta.outputs) == 1, kernel.convention.attrs_at
    keep, gradients = way_back.keep, way_back.gradients
    take_notes = way_back.take_notes if way_back.takes_notes else None

    def forward(ctx: Any, args: tuple[Any, ...], *inputs: Any) -> Any:
        with this_thread.below_autograd:
            result = kernel.call_below_autograd(*args)
        outputs = (result,) if single_output else result
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*keep(inputs + outputs))
        ctx.attrs = args[attrs_at]
        ctx.notes = take_notes(inputs, outputs) if take_notes else NO_NOTES
        return result

    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad
        for gradient in upstream:
            if gradient is not None:
                return (None, *gradients(ctx.saved_tensors, upstream, ctx.attrs, ctx.notes, needs[1:]))
        return (None,) * len(needs)

    return _function(kernel, forward, backward)


class _Call:
    """What `apply` should not look into."""

    __slots__ = ("args", "input_structure", "output_structure", "proceed", "rule")

    args: Sequence[Any]
    proceed: Callable[..., Any]  # runs the op below autograd
    rule: RuleBehind | None
    input_structure: Structure | None  # None if only the rule is differentiated
    output_structure: Structure


def _general_function(kernel: KernelOp, way_back: Backward) -> Callable[..., Any]:
    """Takes a `_Call`, the op's inputs laid flat, and then the tensors of the rule behind a grad op.

    Either group gives the whole derivative, so each pass uses one of them.
    """
    convention = kernel.convention
    optional_lists = [index for index, slot in enumerate(kernel.meta.outputs) if slot.is_list and slot.optional]

    def by_output(flat: Sequence[Any], structure: Structure) -> list[Any]:
        values = unflatten(flat, structure)
        for index in optional_lists:
            values[index] = values[index] or None
        return values

    def forward(ctx: Any, call: _Call, *tensors: Any) -> Any:
        with below_autograd():
            flat_outputs, call.output_structure = flatten(kernel.outputs(call.proceed(*call.args)))
        rule = call.rule
        ctx.input_structure, ctx.output_structure = call.input_structure, call.output_structure
        ctx.rule = rule and rule._replace(tensors=[])
        ctx.rule_count = len(rule.tensors) if rule else 0
        ctx.attrs = convention.attrs(call.args)
        kept: list[Any] = []
        if call.input_structure is not None:
            inputs, outputs = unflatten(tensors, call.input_structure), by_output(flat_outputs, call.output_structure)
            kept, ctx.kept_structure = flatten(way_back.keep(inputs + outputs))
            ctx.notes = way_back.take_notes(inputs, outputs)
        ctx.zeros = [map_tensors(zeros_later, tensor) for tensor in tensors] if rule else None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept, *tensors[len(tensors) - ctx.rule_count :])
        if kernel.may_have_tangents():
            ctx.save_for_forward(*tensors, *flat_outputs)
        return tuple(flat_outputs)

    def needs_the_rule(ctx: Any, upstream: list[Any]) -> bool:
        """A double-grad kernel serves only where it reads every gradient, and is the last derivative taken."""
        return bool(
            not ctx.rule.is_last_resort
            or way_back.grad is None
            or torch.is_grad_enabled()
            or _torch.forward_mode_active()
            or any(upstream[index] is not None for index in way_back.unread)
        )

    def backward(ctx: Any, *flat_upstream: Any) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad[1:]
        if all(gradient is None for gradient in flat_upstream):
            return (None,) * (1 + len(needs))
        upstream = by_output(flat_upstream, ctx.output_structure)
        saved: list[Any] = [tensor if tensor is None else unwrap_if_dead(tensor) for tensor in ctx.saved_tensors]
        own = len(needs) - ctx.rule_count
        if ctx.rule and needs_the_rule(ctx, upstream):
            flat = [None] * own + vjp(ctx.rule.function, saved[-ctx.rule_count :], needs[own:], upstream)
        else:
            slot_needs = tuple(
                any(need) if isinstance(need, list) else need for need in unflatten(needs, ctx.input_structure)
            )
            found = way_back.gradients(unflatten(saved, ctx.kept_structure), upstream, ctx.attrs, ctx.notes, slot_needs)
            flat = spread(found, ctx.input_structure) + [None] * ctx.rule_count
        if ctx.rule and _torch.is_in_compiled_autograd():  # which cannot add the unused group's None to a gradient
            flat = [make() if x is None and need else x for x, make, need in zip(flat, ctx.zeros, needs, strict=True)]
        return (None, *(gradient if need else None for gradient, need in zip(flat, needs, strict=True)))

    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        count, own = len(tangents), len(tangents) - ctx.rule_count

        def find(primals: list[Any], tangents: list[Any], level: forward_mode.Level) -> list[Any]:
            outputs, found = by_output(primals[count:], ctx.output_structure), None
            if ctx.input_structure is not None:
                inputs, input_tangents = (unflatten(flat, ctx.input_structure) for flat in (primals, tangents))
                point = Point(inputs, ctx.attrs, outputs)
                found = forward_mode.of_op(kernel, point, input_tangents, level)
            if found is None and ctx.rule:
                found = forward_mode.of_rule(kernel, ctx.rule.function, primals[own:count], tangents[own:], level)
            return forward_mode.completed(kernel, found, outputs)

        return tuple(forward_mode.below_this_level(find, ctx.saved_tensors, tangents))

    return _function(kernel, forward, backward, jvp)


class Recorder:
    """Records calls of `kernel` for one backward."""

    def __init__(self, kernel: KernelOp, grad: KernelOp | None) -> None:
        self.kernel = kernel
        self.rule = kernel.rule
        way_back = Backward(kernel, grad, kernel.rule)
        # What a recorded call must compute beside what its caller needs.
        self.kept_outputs = 0 if kernel.meta.order else way_back.kept_outputs
        self.apply_short = _short_function(kernel, way_back)
        self._apply = _general_function(kernel, way_back)

    def record(self, proceed: Callable[..., Any], args: Sequence[Any], recording: bool) -> Any:
        kernel, convention = self.kernel, self.kernel.convention
        call = _Call()
        call.proceed = proceed
        call.args = convention.also_needing(args, self.kept_outputs) if recording and self.kept_outputs else args
        rule = call.rule = convention.rule(args)
        inputs, call.input_structure = flatten(convention.inputs(args))
        if rule and not (kernel.tangent_kernel or (rule.is_last_resort and kernel.grad)):
            inputs, call.input_structure = [], None
        flat = self._apply(call, *inputs, *(rule.tensors if rule else ()))
        return as_result(unflatten(flat, call.output_structure))


class AutogradKernel:
    def __init__(self, kernel: KernelOp) -> None:
        self.kernel = kernel
        self._recorders: dict[bool, Recorder] = {}

    @property
    def without_grad_kernel(self) -> set[str]:
        """The devices that have a forward kernel and no grad kernel."""
        kernel = self.kernel
        return kernel.devices - kernel.grad.devices if kernel.grad else set()

    def recorder(self, *, with_grad_kernel: bool = True) -> Recorder:
        """For the op's present rule."""
        kernel, recorder = self.kernel, self._recorders.get(with_grad_kernel)
        if recorder is None or recorder.rule is not kernel.rule:
            recorder = self._recorders[with_grad_kernel] = Recorder(kernel, kernel.grad if with_grad_kernel else None)
        return recorder

    def short_way(self) -> ShortWay | None:
        """None if the backward depends on the call's device."""
        recorder = self.recorder()
        return None if self.without_grad_kernel else ShortWay(recorder.apply_short, recorder.kept_outputs)

    def from_dispatcher(self, keys: Any, *args: Any) -> Any:
        proceed = partial(self.kernel.op.redispatch, keys & AFTER_AUTOGRAD)
        recording = torch.is_grad_enabled() and any_requires_grad(*args)
        if not self.kernel.may_have_tangents() and not recording:
            with below_autograd():
                return proceed(*args)
        recorder = self._recorder_for(args)
        if not transforms_active():
            return recorder.record(proceed, args, recording)
        # This kernel sees one level of torch.func's transforms at a time.
        with _torch.enable_single_level_autograd_function():
            return recorder.record(_torch.seen_by_outer_levels(proceed), args, recording)

    def from_python(self, *args: Any) -> Any:
        """Where the dispatcher would only come straight back here, skip that trip: it doubles the cost of a call."""
        kernel = self.kernel
        inputs = args[: kernel.convention.input_count]
        if not nothing_precedes_autograd(flatten(inputs)[0] if kernel.has_lists else inputs):
            return kernel.for_this_call().op(*args)
        if torch.is_grad_enabled() and any_requires_grad(*inputs) and not autograd_is_skipped():
            recorder = self._recorder_for(args)
            if kernel.has_lists:
                return recorder.record(kernel.call_below_autograd, args, True)
            return recorder.apply_short(kernel.convention.also_needing(args, recorder.kept_outputs), *inputs)
        with this_thread.below_autograd:
            return kernel.call_below_autograd(*args)

    def _recorder_for(self, args: Sequence[Any]) -> Recorder:
        if self.kernel.rule and self.without_grad_kernel:
            tensors = flatten(self.kernel.convention.inputs(args))[0]
            device = next((x.device.type for x in tensors if x is not None and not x.is_cpu), "cpu")
            return self.recorder(with_grad_kernel=device not in self.without_grad_kernel)
        return self.recorder()

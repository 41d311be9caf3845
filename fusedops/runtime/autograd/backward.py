"""What a call keeps for its backward, and the backward itself. All that the declaration fixes is worked out once.

An op is differentiated by its grad op if it has one, and otherwise by its rule or formula, which autograd can
differentiate again. With neither, its backward is an error. Under compiled autograd, Dynamo traces `gradients`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops.meta.declaration import grad_name, primal_name
from fusedops.runtime.autograd.missing_derivative import missing_derivative
from fusedops.runtime.calling.convention import RuleBehind
from fusedops.runtime.calling.formula import Formula
from fusedops.runtime.calling.infer import encode_layout
from fusedops.runtime.calling.kernel_op import KernelOp
from fusedops.runtime.calling.rule import Rule, Summary
from fusedops.runtime.calling.values import Value, flatten, map_tensors, picker, tensors_of, unflatten


class Notes:
    """What a backward must know of tensors that are not kept. It holds none, so that hooks see all that are."""

    layouts: Mapping[int, list[Any]] = MappingProxyType({})
    summaries: Sequence[Summary] = ()
    output_zeros: Sequence[Any] = ()
    input_zeros: Sequence[Any] = ()


NO_NOTES = Notes()


class Backward:
    """The backward of `kernel` through this grad op and this rule. Recorded graphs keep it when a new rule is set."""

    def __init__(self, kernel: KernelOp, grad: KernelOp | None, rule: Rule | Formula | None) -> None:
        meta = self.meta = kernel.meta
        self.grad = grad
        self.rule = rule
        names = [slot.name for slot in (*meta.inputs, *meta.outputs)]
        gradient_names = [grad_name(slot.name) for slot in meta.outputs]
        by_kernel = [slot.name for slot in grad.meta.inputs] if grad else []
        by_rule = rule.reads if rule else []

        kept = [index for index, name in enumerate(names) if name in by_kernel or name in by_rule]
        # From the inputs and outputs to those that are saved.
        self.keep = picker(kept)
        self.kept_outputs = sum(1 << index - len(meta.inputs) for index in kept if index >= len(meta.inputs))
        self.unread = [index for index, name in enumerate(gradient_names) if name not in (by_kernel or by_rule)]
        # A backward knows what was kept, the upstream gradients and the attributes, in that order.
        known = [*(names[index] for index in kept), *gradient_names, *(attr.name for attr in meta.attrs)]
        self._for_rule = [known.index(name) for name in by_rule]
        grad_attrs = [attr.name for attr in grad.meta.attrs] if grad else []
        self._for_grad = [known.index(name) for name in (*by_kernel, *grad_attrs)]

        # For each output of the grad op, the input that it is the gradient of.
        grad_outputs = grad.meta.outputs if grad else ()
        self._targets = [names.index(primal_name(slot.name)) for slot in grad_outputs]
        self._described = [
            index
            for index, slot in zip(self._targets, grad_outputs, strict=True)
            if grad and grad.meta.mirrored_input(slot) is None and slot in grad.meta.returned_outputs
        ]
        # The derivatives of a Map or a Scan take None for a gradient of zeros.
        takes_none = meta.nest is not None and not isinstance(rule, Rule)
        double = grad.grad if grad and not isinstance(rule, Rule) and not takes_none else None
        by_double = [slot.name for slot in double.meta.inputs] if double else []
        # The inputs whose gradients the double-grad op reads, or reads the gradient of.
        self._read_by_double = [
            index
            for index, slot in zip(self._targets, grad_outputs, strict=True)
            if slot.name in by_double or grad_name(slot.name) in by_double
        ]
        self._request = cache(self._make_request)

        # Where a gradient may reach one output and not another, zeros stand for the other's.
        reachable = [slot for slot in meta.outputs if double or not slot.saved]
        is_partial = not takes_none and (len(reachable) > 1 or any(slot.is_list for slot in reachable))
        self._filled = [
            index
            for index, slot in enumerate(meta.outputs)
            if is_partial and not slot.saved and (rule or index not in self.unread)
        ]
        self._reads_summaries = isinstance(rule, Rule) or bool(self._read_by_double)
        self.takes_notes = bool(self._described or self._reads_summaries or self._filled or not (grad or rule))
        self._may_have_tangents = kernel.may_have_tangents

    def take_notes(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Notes:
        notes = Notes()
        if self._described:
            notes.layouts = {index: encode_layout(inputs[index]) for index in self._described}
        if self._reads_summaries:
            notes.summaries = [Summary(value) for value in inputs]
        if self._filled:
            notes.output_zeros = [map_tensors(zeros_later, outputs[index]) for index in self._filled]
        if not (self.grad or self.rule):
            notes.input_zeros = [map_tensors(zeros_later, value) for value in inputs]
        return notes

    def gradients(
        self,
        kept: Sequence[Value],
        upstream: Sequence[Any],
        attrs: Sequence[Any],
        notes: Notes,
        needs: tuple[bool, ...],
    ) -> Sequence[Value]:
        """One for each input."""
        if not (self.grad or self.rule):
            return self._refuse(upstream, notes)
        refusals = []
        for index in self.unread:
            if upstream[index] is not None:
                refusals += [
                    self._refuse_output(index, item) for item in tensors_of(upstream[index]) if item is not None
                ]
        if self._filled:
            upstream = list(upstream)
            for index, zeros in zip(self._filled, notes.output_zeros, strict=True):
                upstream[index] = _or_zeros(upstream[index], zeros)

        known = (*kept, *upstream, *attrs)
        if self.grad:
            gradients = self._by_kernel(self.grad, known, attrs, notes, needs)
        else:
            gradients = self._by_rule([known[index] for index in self._for_rule], attrs, notes, needs)
        for zero in refusals:
            gradients = [map_tensors(zero.add, gradient) for gradient in gradients]
        return gradients

    def _by_rule(self, read: Sequence[Value], attrs: Sequence[Any], notes: Notes, needs: Sequence[bool]) -> list[Value]:
        assert self.rule is not None
        return self.rule.gradients(dict(zip(self.rule.reads, read, strict=True)), attrs, notes.summaries, needs)

    def _by_kernel(
        self, grad: KernelOp, known: Sequence[Any], attrs: Sequence[Any], notes: Notes, needs: tuple[bool, ...]
    ) -> Sequence[Value]:
        again = torch.is_grad_enabled()
        also = tuple(i for i in self._read_by_double if notes.summaries[i].differentiable) if again else ()
        wanted, described, positions = (self._make_request if is_dynamo_compiling() else self._request)(needs, also)
        if not wanted:
            return [None] * len(needs)
        layouts = [word for index in described for word in notes.layouts[index]] if described else []
        args = grad.convention.grad_args([known[index] for index in self._for_grad], wanted, layouts)
        if self.rule and (again or self._may_have_tangents()):
            result = grad.convention.call_with_rule(grad.op, args, self._rule_behind(known, attrs, notes, needs))
        else:
            result = grad.call(*args)
        results = (result, None) if len(self._targets) == 1 else (*result, None)
        return [results[position] for position in positions]

    def _make_request(self, needs: tuple[bool, ...], also: tuple[int, ...]) -> tuple[int, list[int], list[int]]:
        """The grad op's `needs`, the inputs in its `layouts`, and each input's place in (*results, None)."""
        wanted = [index for index in self._targets if needs[index] or index in also]
        positions = [
            self._targets.index(index) if need and index in self._targets else -1 for index, need in enumerate(needs)
        ]
        bits = sum(1 << self._targets.index(index) for index in wanted)
        return bits, [index for index in wanted if index in self._described], positions

    def _rule_behind(
        self, known: Sequence[Any], attrs: Sequence[Any], notes: Notes, needs: Sequence[bool]
    ) -> RuleBehind:
        flat, structure = flatten([known[index] for index in self._for_rule])
        present = [tensor is not None for tensor in flat]

        def function(tensors: Sequence[Value]) -> list[Value]:
            given = iter(tensors)
            read = unflatten([next(given) if is_present else None for is_present in present], structure)
            gradients = self._by_rule(read, attrs, notes, needs)
            return [gradients[index] for index in self._targets]

        return RuleBehind([tensor for tensor in flat if tensor is not None], function, isinstance(self.rule, Formula))

    def _refuse(self, upstream: Sequence[Any], notes: Notes) -> list[Value]:
        meta = self.meta
        order = meta.nest.runs.derivatives if meta.nest else meta.order
        remedy = "" if meta.nest else ("FUSEDOPS_GRAD_OP", "FUSEDOPS_DOUBLE_GRAD_OP", "")[order]
        message = (
            f"{meta.authors_name} has no {('first', 'second', 'third')[order]} derivative: "
            f"{f'declare a {remedy}, or ' if remedy else ''}give it a rule with set_grad or a formula with set_formula"
        )
        gradient = next(item for item in flatten(upstream)[0] if item is not None)
        zero = missing_derivative(gradient, message, unless_zero=False)
        return [map_tensors(zero.add, _or_zeros(None, zeros)) for zeros in notes.input_zeros]

    def _refuse_output(self, index: int, gradient: Tensor) -> Tensor:
        name = self.meta.outputs[index].name
        message = (
            f"{self.meta.title}: a gradient reached the output `{name}`, but the op's backward does not read it. "
            f"Make the backward take {grad_name(name)}, or detach() that output."
        )
        return missing_derivative(gradient, message, unless_zero=True)


def zeros_later(tensor: Tensor) -> Callable[[], Tensor]:
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    return lambda: torch.zeros(shape, dtype=dtype, device=device)


def _or_zeros(gradient: Any, zeros: Any) -> Value:
    if isinstance(zeros, list):
        return [
            make() if item is None else item for item, make in zip(gradient or [None] * len(zeros), zeros, strict=True)
        ]
    return zeros() if gradient is None and zeros else gradient

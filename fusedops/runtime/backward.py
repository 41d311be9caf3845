"""What one call keeps for its backward, and the backward itself.

An op is differentiated by the first of these that applies:
    a grad op called for an op with a rule    the rule's vjp
    it has a grad op                          that op's kernel
    it has a rule                             the rule, which autograd can differentiate again
Otherwise its backward is an error.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from fusedops.meta.declaration import grad_name, primal_name
from fusedops.runtime.formula import Formula
from fusedops.runtime.infer import encode_layout
from fusedops.runtime.kernel_op import KernelOp
from fusedops.runtime.missing_derivative import missing_derivative
from fusedops.runtime.rule import Rule, Summary
from fusedops.runtime.values import Value, flatten, map_tensors, tensors_of, unflatten

# From a grad op's rule tensors to its outputs, as the rule computes them.
RuleFunction = Callable[[Sequence[Value]], list[Value]]


class _Pending(threading.local):
    """The rule behind the grad op that this thread is calling. A function cannot go through the dispatcher."""

    rule: RuleFunction | None = None


pending = _Pending()


class Wiring:
    """The part of the backward that is the same for every call of `kernel` with this rule."""

    def __init__(self, kernel: KernelOp, rule: Rule | Formula | None) -> None:
        meta, grad = kernel.meta, kernel.grad
        self.kernel = kernel
        self.rule = rule
        self.names = [slot.name for slot in (*meta.inputs, *meta.outputs)]
        self.gradient_names = [grad_name(slot.name) for slot in meta.outputs]
        by_kernel = [slot.name for slot in grad.meta.inputs] if grad else []
        by_rule = rule.reads if rule else []
        self.kept = [index for index, name in enumerate(self.names) if name in by_kernel or name in by_rule]
        self.kept_outputs = sum(1 << index - len(meta.inputs) for index in self.kept if index >= len(meta.inputs))
        self.reads_gradient = [name in (by_kernel or by_rule) for name in self.gradient_names]
        self.grad_inputs = by_kernel
        self.attr_names = [attr.name for attr in meta.attrs]
        self.grad_attrs = [self.attr_names.index(attr.name) for attr in grad.meta.attrs] if grad else []
        # For each output of the grad op: the input that it is the gradient of, and whether `layouts` must describe it.
        self.targets: list[tuple[int, bool]] = []
        # The grad op's outputs that the double-grad op reads, or reads the gradient of.
        self.read_by_double: list[bool] = []
        if grad:
            by_double = [slot.name for slot in grad.grad.meta.inputs] if grad.grad and not rule else []
            for slot in grad.meta.outputs:
                described = grad.meta.mirrored_input(slot) is None and slot in grad.meta.returned_outputs
                self.targets.append((self.names.index(primal_name(slot.name)), described))
                self.read_by_double.append(slot.name in by_double or grad_name(slot.name) in by_double)
        self.described = [index for index, described in self.targets if described]
        self.several_outputs = len(meta.outputs) > 1 or meta.outputs[0].is_list
        self.reads_summaries = bool(rule) or any(self.read_by_double)


class Backward:
    """Holds no tensor: those go through save_for_backward, so that hooks see them and backward frees them."""

    layouts: Mapping[int, list[Any]] = MappingProxyType({})
    summaries: Sequence[Summary] = ()
    zeros: Sequence[Any] = ()
    input_zeros: Sequence[Any] = ()

    def __init__(self, wiring: Wiring, inputs: Sequence[Value], attrs: Sequence[Any], outputs: list[Value]) -> None:
        self.wiring = wiring
        self.attrs = attrs
        if wiring.described:
            self.layouts = {index: encode_layout(inputs[index]) for index in wiring.described}
        if wiring.reads_summaries:
            self.summaries = [Summary(value) for value in inputs]
        if wiring.several_outputs:
            self.zeros = [map_tensors(_zeros_later, value) for value in outputs]
        if not (wiring.targets or wiring.rule):
            self.input_zeros = [map_tensors(_zeros_later, value) for value in inputs]

    def __call__(self, kept: list[Value], upstream: list[Any], needs: Sequence[bool]) -> list[Value]:
        """One gradient for each input."""
        wiring = self.wiring
        if not (wiring.targets or wiring.rule):
            return self._refuse(upstream)
        tensors = {wiring.names[index]: value for index, value in zip(wiring.kept, kept, strict=True)}
        refusals = []
        for index, gradient in enumerate(upstream):
            if not wiring.reads_gradient[index]:
                refusals += [self._refuse_output(index, item) for item in tensors_of(gradient) if item is not None]
            if (
                self.zeros
                and (wiring.reads_gradient[index] or wiring.rule)
                and not wiring.kernel.meta.outputs[index].saved
            ):
                gradient = _or_zeros(gradient, self.zeros[index])
            tensors[wiring.gradient_names[index]] = gradient
        gradients = self._by_kernel(tensors, needs) if wiring.targets else self._by_rule(tensors, needs)
        for zero in refusals:
            gradients = [map_tensors(zero.add, gradient) for gradient in gradients]
        return gradients

    def _by_rule(self, tensors: dict[str, Value], needs: Sequence[bool]) -> list[Value]:
        assert self.wiring.rule
        return self.wiring.rule.gradients(tensors, self.attrs, self.summaries, needs)

    def _by_kernel(self, tensors: dict[str, Value], needs: Sequence[bool]) -> list[Value]:
        wiring = self.wiring
        grad = wiring.kernel.grad
        assert grad
        again = torch.is_grad_enabled()
        wanted = 0
        layouts: list[Any] = []
        for bit, (index, described) in enumerate(wiring.targets):
            if needs[index] or (again and wiring.read_by_double[bit] and self.summaries[index].differentiable):
                wanted |= 1 << bit
                if described:
                    layouts += self.layouts[index]
        gradients: list[Value] = [None] * len(needs)
        if not wanted:
            return gradients

        args = grad.lower([*map(tensors.get, wiring.grad_inputs), *(self.attrs[index] for index in wiring.grad_attrs)])
        if again and wiring.rule:
            rule_tensors, rule = self._rule_behind_kernel(tensors, needs)
            outer, pending.rule = pending.rule, rule
            try:
                result = grad.op(*args, wanted, layouts, rule_tensors)
            finally:
                pending.rule = outer
        else:
            result = grad.call(*args, wanted, layouts, [])
        for (index, _), gradient in zip(wiring.targets, grad.outputs(result), strict=True):
            if needs[index]:
                gradients[index] = gradient
        return gradients

    def _rule_behind_kernel(
        self, tensors: dict[str, Value], needs: Sequence[bool]
    ) -> tuple[list[Tensor], RuleFunction]:
        assert self.wiring.rule
        read = [name for name in self.wiring.rule.reads if tensors[name] is not None]
        absent: dict[str, Value] = {name: None for name in self.wiring.rule.reads if name not in read}
        flat, structure = flatten(tensors[name] for name in read)

        def rule(rule_tensors: Sequence[Value]) -> list[Value]:
            gradients = self._by_rule(absent | dict(zip(read, unflatten(rule_tensors, structure), strict=True)), needs)
            return [gradients[index] for index, _ in self.wiring.targets]

        return flat, rule

    def _refuse(self, upstream: list[Any]) -> list[Value]:
        meta = self.wiring.kernel.meta
        remedy = ("FUSEDOPS_GRAD_OP", "FUSEDOPS_DOUBLE_GRAD_OP", "")[meta.order]
        message = (
            f"{meta.name} has no {('first', 'second', 'third')[meta.order]} derivative: "
            f"{f'declare a {remedy}, or ' if remedy else ''}give it a rule with set_grad"
        )
        gradient = next(item for item in flatten(upstream)[0] if item is not None)
        zero = missing_derivative(gradient, message, unless_zero=False)
        return [map_tensors(zero.add, _or_zeros(None, zeros)) for zeros in self.input_zeros]

    def _refuse_output(self, index: int, gradient: Tensor) -> Tensor:
        meta = self.wiring.kernel.meta
        name = meta.outputs[index].name
        message = (
            f"{meta.title}: a gradient reached the output `{name}`, but the op's backward does not read it. "
            f"Make the backward take {grad_name(name)}, or detach() that output."
        )
        return missing_derivative(gradient, message, unless_zero=True)


def _zeros_later(tensor: Tensor) -> Callable[[], Tensor]:
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    return lambda: torch.zeros(shape, dtype=dtype, device=device)


def _or_zeros(gradient: Any, zeros: Any) -> Value:
    if isinstance(zeros, list):
        return [
            make() if item is None else item for item, make in zip(gradient or [None] * len(zeros), zeros, strict=True)
        ]
    return zeros() if gradient is None and zeros else gradient

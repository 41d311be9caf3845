"""Joins the ops of a Map or a Scan, which meta/derived.py lists: forward mode, and the twins for vmap.

An author's formula or rule is handed on to them, for the orders of derivative that no kernel gives.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from fusedops.runtime.autograd.backward import NO_NOTES, Backward
from fusedops.runtime.autograd.forward_mode import transposed
from fusedops.runtime.calling.formula import Formula
from fusedops.runtime.calling.kernel_op import KernelOp, Point
from fusedops.runtime.calling.rule import Rule
from fusedops.runtime.calling.values import as_result


def join_family(forward: KernelOp) -> None:
    assert forward.mapped
    for kernel, twin in zip(forward.family(), forward.mapped.family(), strict=False):  # the twins come last
        kernel.twin_for_vmap = _twin_finder(kernel, twin)
        twin.twin_for_vmap = partial(_itself, twin)
    for op in (forward, forward.mapped):
        if op.tangent and op.grad:
            first = _Tangent(op, op.tangent)
            op.tangent_kernel = first.of_outputs
            if op.tangent.tangent:
                op.tangent.tangent_kernel = _Tangent(op.tangent, op.tangent.tangent).of_tangents
                op.grad.tangent_kernel = first.of_gradients


def _itself(twin: KernelOp) -> KernelOp:
    return twin


def _twin_finder(kernel: KernelOp, twin: KernelOp) -> Callable[[], KernelOp | None]:
    @lru_cache(1)
    def mapped(formula: Formula) -> Formula:
        def function(**arguments: Any) -> Any:
            tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
            return torch.vmap(lambda sample: formula.function(**arguments | sample))(tensors)

        return Formula(twin.meta, function)

    def find() -> KernelOp | None:
        """A rule is written for one sample."""
        if isinstance(kernel.rule, Rule):
            return None
        twin.rule = kernel.rule and mapped(kernel.rule)
        return twin

    return find


class _Tangent:
    """`tangent` takes the inputs of `primal`, and then a tangent for each of the author's that can have one."""

    def __init__(self, primal: KernelOp, tangent: KernelOp) -> None:
        self._primal = primal
        self._tangent = tangent
        inputs, outputs = primal.meta.inputs, primal.meta.outputs
        varying = [index for index, slot in enumerate(inputs) if not slot.is_discrete]
        self._varying = varying[: len(tangent.meta.inputs) - len(inputs)]
        self._smooth = [index for index, slot in enumerate(outputs) if not slot.is_discrete]
        self._formula_from = lru_cache(1)(self._make_formula)
        self._way_back = lru_cache(2)(lambda kernel, rule: Backward(kernel, kernel.grad, rule))

    def of_outputs(self, point: Point, tangents: list[Any]) -> list[Any]:
        directions = self._directions(point, tangents)
        needs = sum(1 << bit for bit, index in enumerate(self._smooth) if point.outputs[index] is not None)
        found: Sequence[Any] = [None] * len(self._smooth)
        if _any_given(directions):
            found = _call(self._with_formula(), [*point.inputs, *directions, *point.attrs], needs)
        return _placed(found, self._smooth, len(point.outputs))

    def of_tangents(self, point: Point, tangents: list[Any]) -> list[Any]:
        """`primal` is itself J v, whose tangent is w^T H v + J dv."""
        found, count = self.of_outputs(point, tangents), len(point.inputs) - len(self._varying)
        if _any_given(tangents[count:]):
            needs = sum(1 << bit for bit, output in enumerate(point.outputs) if output is not None)
            values = [*point.inputs[:count], *map(_like, tangents[count:], point.inputs[count:]), *point.attrs]
            found = list(map(_sum, found, _call(self._primal, values, needs)))
        return found

    def of_gradients(self, point: Point, tangents: list[Any]) -> list[Any] | None:
        """The tangent of the grad op's J^T g is g H v + J^T dg. A rule replaces the kernels of second derivatives."""
        primal = self._primal
        if isinstance(primal.rule, Rule):
            return None
        count = len(primal.meta.inputs)
        inputs, upstream = point.inputs[:count], point.inputs[count:]
        needs = [each is not None for each in _placed(point.outputs, self._varying, count)]
        found: list[Any] = [None] * count
        if _any_given(directions := self._directions(point, tangents)):
            found = self._pull_back(self._with_formula(), [*inputs, *directions], point.attrs, upstream, needs)
        if _any_given(tangents[count:]):
            moved = _placed(list(map(_like, tangents[count:], upstream)), self._smooth, len(primal.meta.outputs))
            found = list(map(_sum, found, self._pull_back(primal, inputs, point.attrs, moved, needs)))
        return [found[index] for index in self._varying]

    def _directions(self, point: Point, tangents: list[Any]) -> list[Any]:
        return [_like(tangents[index], point.inputs[index]) for index in self._varying]

    def _pull_back(
        self, kernel: KernelOp, inputs: list[Any], attrs: Sequence[Any], upstream: list[Any], needs: list[bool]
    ) -> list[Any]:
        way_back = self._way_back(kernel, kernel.rule)
        wanted = (*needs, *[False] * (len(inputs) - len(needs)))
        return list(way_back.gradients(way_back.keep(inputs), upstream, attrs, NO_NOTES, wanted))

    def _with_formula(self) -> KernelOp:
        self._tangent.rule = self._primal.rule and self._formula_from(self._primal.rule)
        return self._tangent

    def _make_formula(self, rule: Rule | Formula) -> Formula:
        primal, meta, count = self._primal, self._tangent.meta, len(self._primal.meta.inputs)

        def function(**arguments: Any) -> Any:
            tensors, attrs = ([arguments[each.name] for each in group] for group in (meta.inputs, meta.attrs))
            outputs = _call(primal, [*tensors[:count], *attrs], (1 << len(primal.meta.outputs)) - 1)
            point = Point(tensors[:count], attrs, outputs)
            found: list[Any] = transposed(rule, point, _placed(tensors[count:], self._varying, count))
            return as_result([torch.zeros_like(outputs[i]) if found[i] is None else found[i] for i in self._smooth])

        return Formula(meta, function)


def _call(kernel: KernelOp, values: list[Any], needs: int) -> list[Any]:
    return kernel.outputs(kernel.op(*kernel.convention.forward_args(values, needs)))


def _placed(values: Sequence[Any], positions: list[int], count: int) -> list[Any]:
    by_position = dict(zip(positions, values, strict=True))
    return [by_position.get(index) for index in range(count)]


def _any_given(tensors: Sequence[Any]) -> bool:
    return any(tensor is not None for tensor in tensors)


def _like(tangent: Any, primal: Any) -> Any:
    return None if tangent is None else tangent.to(primal.dtype)


def _sum(first: Any, second: Any) -> Any:
    return second if first is None else first if second is None else first + second

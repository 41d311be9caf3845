"""The tangents of an op's outputs. They come from the first of these that it has:

    `KernelOp.tangent_kernel`    see `of_op`
    a rule                       transposed: it is linear in the upstream gradients, so its vjp is the op's jvp
    a formula                    run on dual tensors
    a rule behind a grad op      run on dual tensors

The outputs' values are the kernel's in every case.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedops import _torch
from fusedops.meta.declaration import grad_name
from fusedops.runtime.calling.differentiate import Function, jvp, vjp
from fusedops.runtime.calling.formula import Formula
from fusedops.runtime.calling.kernel_op import KernelOp, Point
from fusedops.runtime.calling.rule import Rule, Summary
from fusedops.runtime.calling.values import Value, flatten, is_differentiable, map_tensors, spread, tensors_of


class Level(enum.Enum):
    """Where the tangents are."""

    DUAL_TENSORS = enum.auto()
    FUNC_JVP = enum.auto()
    # Dual tensors that were made inside torch.func.grad, whose level cannot be left without losing its gradients.
    INSIDE_FUNC_GRAD = enum.auto()


def below_this_level(
    find: Callable[[list[Any], list[Any], Level], list[Any]], duals: Sequence[Any], tangents: Sequence[Any]
) -> list[Any]:
    """Calls `find(primals, tangents, level)` as ordinary code, which may call any op or transform.

    Autograd calls a Function's jvp with forward mode off, which would hide its work from an outer `torch.func.jvp`.
    """
    with _torch.forward_mode_enabled():
        if _torch.is_in_func_jvp():
            with _torch.outside_this_transform() as (unwrap, wrap):
                primals, unwrapped = ([map_tensors(unwrap, x) for x in each] for each in (duals, tangents))
                found = find(primals, unwrapped, Level.FUNC_JVP)
            return [map_tensors(wrap, tangent) for tangent in found]
        primals = [map_tensors(lambda x: forward_ad.unpack_dual(x, level=0).primal, dual) for dual in duals]
        level = Level.INSIDE_FUNC_GRAD if _torch.transforms_active() else Level.DUAL_TENSORS
        return find(primals, list(tangents), level)


def of_op(kernel: KernelOp, point: Point, tangents: list[Any], level: Level) -> Sequence[Value] | None:
    """One for each output, or None if the op has no means. A tangent, or an item of a list, is None where it is zero.

    The tensors carry no tangent of this level, and whatever is done with them is seen by autograd and outer levels.
    """
    if kernel.tangent_kernel and (found := kernel.tangent_kernel(point, tangents)) is not None:
        return found
    rule = kernel.rule
    if isinstance(rule, Rule):
        _require_reverse_mode(kernel, level)
        return _copied(transposed(rule, point, tangents))
    if isinstance(rule, Formula):

        def outputs(inputs: list[Value]) -> list[Value]:
            return rule.outputs_like(point.outputs, [*inputs, *point.attrs])

        return _copied(jvp(outputs, point.inputs, tangents, own_level=level is Level.FUNC_JVP))
    return None


def of_rule(kernel: KernelOp, function: Function, tensors: list[Any], tangents: list[Any], level: Level) -> list[Value]:
    """A grad op's, from the rule behind it."""
    _require_reverse_mode(kernel, level)
    return _copied(jvp(function, tensors, tangents, own_level=level is Level.FUNC_JVP))


def completed(kernel: KernelOp, tangents: Sequence[Value] | None, outputs: list[Value]) -> list[Tensor | None]:
    """Flat, and as autograd wants them: one of the same dtype for each differentiable tensor, and no other."""
    if tangents is None:
        raise NotImplementedError(
            f"{kernel.meta.authors_name} has no forward-mode derivative: give it a formula with set_formula or a "
            "rule with set_grad, or use reverse mode (grad, vjp, jacrev)"
        )
    flat, structure = flatten(outputs)
    return [_fitted(tangent, output) for tangent, output in zip(spread(tangents, structure), flat, strict=True)]


def _fitted(tangent: Tensor | None, output: Tensor | None) -> Tensor | None:
    if output is None or not is_differentiable(output):
        return None
    return torch.zeros_like(output) if tangent is None else tangent.to(output.dtype)


def _copied(tangents: Sequence[Value]) -> list[Value]:
    """Python code may hand an input's tangent straight back, and a later write to the output would then change it."""
    return [map_tensors(lambda item: None if item is None else item.clone(), value) for value in tangents]


def transposed(rule: Rule | Formula, point: Point, tangents: list[Any]) -> list[Value]:
    meta = rule.meta
    for slot, value in zip(meta.outputs, point.outputs, strict=True):
        if not slot.saved and grad_name(slot.name) not in rule.reads and any(map(is_differentiable, tensors_of(value))):
            raise NotImplementedError(
                f"{meta.name} has no forward-mode derivative of `{slot.name}`: make its rule take grad_{slot.name}"
            )
    known = {slot.name: x for slot, x in zip((*meta.inputs, *meta.outputs), point.inputs + point.outputs, strict=True)}
    summaries = [Summary(value) for value in point.inputs]
    needs = [any(item is not None for item in tensors_of(tangent)) for tangent in tangents]

    def gradients(upstream: list[Value]) -> list[Value]:
        named = {grad_name(slot.name): value for slot, value in zip(meta.outputs, upstream, strict=True)}
        return rule.gradients(known | named, point.attrs, summaries, needs)

    pairs = zip(meta.outputs, point.outputs, strict=True)
    zeros = [None if slot.saved else map_tensors(torch.zeros_like, value) for slot, value in pairs]
    return vjp(gradients, zeros, [True] * len(zeros), tangents)


def _require_reverse_mode(kernel: KernelOp, level: Level) -> None:
    if level is Level.INSIDE_FUNC_GRAD:
        raise NotImplementedError(
            f"{kernel.meta.name} has no forward-mode derivative for dual tensors that are made inside torch.func.grad "
            "or vjp: use torch.func.jvp there"
        )

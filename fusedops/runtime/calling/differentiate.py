"""Derivatives of a Python function from a list of slots' values to another."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fusedops._torch import forward_mode_active, is_transform_wrapper, new_jvp_level, transforms_active
from fusedops.runtime.calling.values import Value, flatten, is_differentiable, map_tensors, spread, unflatten

Function = Callable[[list[Value]], Sequence[Value]]
FlatFunction = Callable[..., Sequence[Tensor | None]]


def vjp(function: Function, primals: Sequence[Value], needs: Sequence[bool], cotangents: Sequence[Any]) -> list[Value]:
    """The partial derivatives of sum(function(primals) * cotangents), themselves differentiable if grad mode is on."""
    flat, structure = flatten(primals)
    wanted = flatten(
        need if length is None else [need] * length for need, length in zip(needs, structure, strict=True)
    )[0]
    varying = [index for index, x in enumerate(flat) if wanted[index] and x is not None and is_differentiable(x)]
    weights, output_structure = flatten(cotangents)

    def of_varying(*tensors: Tensor) -> list[Tensor | None]:
        return spread(function(unflatten(_replaced(flat, varying, tensors), structure)), output_structure)

    found = _flat_vjp(of_varying, [flat[index] for index in varying], weights) if varying else []
    return unflatten(_replaced([None] * len(flat), varying, found), structure)


def jvp(function: Function, primals: Sequence[Value], tangents: Sequence[Any], *, own_level: bool) -> list[Value]:
    """Within a dual level that is already open. With `own_level`, the primals may have tangents of outer transforms."""
    flat, structure = flatten(primals)
    with new_jvp_level() if own_level else nullcontext(lambda tensor: tensor) as unwrap:
        pairs = zip(flat, spread(tangents, structure), strict=True)
        duals = [x if tangent is None else forward_ad.make_dual(x, tangent, level=0) for x, tangent in pairs]

        def tangent_of(output: Tensor | None) -> Tensor | None:
            tangent = None if output is None else forward_ad.unpack_dual(output, level=0).tangent
            return None if tangent is None else unwrap(tangent)

        return [map_tensors(tangent_of, value) for value in function(unflatten(duals, structure))]


def _replaced(items: Sequence[Any], positions: Sequence[int], replacements: Sequence[Any]) -> list[Any]:
    by_position = dict(zip(positions, replacements, strict=True))
    return [by_position.get(index, item) for index, item in enumerate(items)]


def _flat_vjp(
    function: FlatFunction, primals: Sequence[Tensor], cotangents: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    def projected(*tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        pairs = [
            (y, v)
            for y, v in zip(function(*tensors), cotangents, strict=True)
            if y is not None and v is not None and is_differentiable(y)
        ]
        return [y for y, _ in pairs], [v.to(y.dtype) for y, v in pairs]

    # torch.func.vjp refuses saved-tensor hooks, and torch.autograd.grad does not see through torch.func's wrappers.
    # Dynamo, which gets here under compiled autograd, traces only the first.
    if torch.compiler.is_dynamo_compiling() or transforms_active() or any(map(is_transform_wrapper, primals)):
        used: list[Tensor] = []

        def outputs_only(*tensors: Tensor) -> list[Tensor]:
            outputs, used[:] = projected(*tensors)
            return outputs or [tensors[0].new_zeros(())]

        _, pull_back, *_ = torch.func.vjp(outputs_only, *primals)
        gradients: Sequence[Tensor | None] = pull_back(used) if used else [None] * len(primals)
        return gradients

    create_graph = torch.is_grad_enabled()
    # Detaching would drop a tangent.
    detach = torch.clone if forward_mode_active() else torch.detach
    with torch.enable_grad():
        # A view has no history of its own to share with another primal, which makes the derivatives partial.
        leaves = [x.view_as(x) if x.requires_grad else detach(x).requires_grad_() for x in primals]
        pairs = [(y, v) for y, v in zip(*projected(*leaves), strict=True) if y.requires_grad]
        if not pairs:
            return [None] * len(primals)
        outputs, weights = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, leaves, weights, create_graph=create_graph, allow_unused=True)

"""Holds autograd's gradients to finite differences, or to a reference's own.

A gradient passes if it lies between the slopes to the left and to the right of the point, give or take rounding. At a
kink or a jump, where a central difference means nothing, the slope on the other side is still right.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fusedops.meta.declaration import grad_name
from fusedops.runtime.calling.values import is_differentiable
from fusedops.testing._compare import assert_same, precision_bits, tolerance, typical_size
from fusedops.testing._sample import Tensors, copies, gradients, random_like

Function = Callable[[Tensors], Tensors]

# Of each input; every element costs two calls. The ends, where loops go wrong, are always among them.
MOST_ELEMENTS = 256
END_ELEMENTS = 32
# Relative to the element, by the precision of the differences.
_STEP_BY_BITS = {64: 2**-20, 32: 2**-8, 16: 2**-3, 8: 2**-1}
# How many units in the last place an output may be off.
_OUTPUT_ULPS = 4
# Between two gradients lie the reference's own rounding error, and the op's, which may be twice as large.
_TIMES_THE_REFERENCES_ERROR = 3


def check_derivative(function: Function, inputs: Tensors, varying: Sequence[str], hints: Mapping[str, str]) -> None:
    """`hints` adds to the message about an input."""
    leaves = copies(inputs, requires_grad=varying)
    outputs = function(leaves)
    if not (varying and outputs):
        return
    upstream = random_like(outputs)
    found = gradients(outputs, leaves, upstream)
    point = _widest_point(function, inputs, outputs)
    for name in varying:
        rows = [
            (position, _real_elements(found[name])[position].item(), low, high, noise)
            for position, low, high, noise in _slopes(function, point, name, upstream)
        ]
        scale = max((min(abs(low), abs(high)) for _, _, low, high, _ in rows), default=0.0)
        slack = 10 * tolerance(inputs[name].dtype) if precision_bits(inputs[name].dtype) > 16 else 0.05
        for position, value, low, high, noise in rows:
            margin = noise + slack * max(scale, typical_size(upstream[next(iter(upstream))]) * 1e-3)
            if not low - margin <= value <= high + margin:
                element = position // 2 if inputs[name].is_complex() else position
                index = [int(each) for each in torch.unravel_index(torch.tensor(element), inputs[name].shape)]
                raise AssertionError(
                    f"the gradient of `{name}` at {index} is {value:.6g}, but its numerical derivative is "
                    f"{(low + high) / 2 + 0.0:.6g}{hints.get(name, '')}"
                )
    _check_each_alone(function, inputs, upstream, found)


def check_against_reference(function: Function, reference: Function, inputs: Tensors, varying: Sequence[str]) -> None:
    ours, theirs = (copies(inputs, requires_grad=varying) for _ in range(2))
    outputs = function(ours)
    if not (varying and outputs):
        return
    upstream = random_like(outputs)
    found, expected = gradients(outputs, ours, upstream), gradients(reference(theirs), theirs, upstream)
    for name in varying:
        try:
            _assert_same_gradient(name, found[name], expected[name])
        except AssertionError:
            # Terms that cancel leave their rounding errors in a gradient of 0, as in a straight-through quantiser's.
            wide, exact = (_in_float64(each, inputs, upstream, name) for each in (function, reference))
            if exact is None:
                raise
            slack = _TIMES_THE_REFERENCES_ERROR * (expected[name] - exact).abs().nan_to_num(0, 0).max().item()
            if wide is not None:
                _assert_same_gradient(name, wide, exact)
                slack += _OUTPUT_ULPS * _last_place_of_terms(inputs[name], outputs, upstream)
            _assert_same_gradient(name, found[name], expected[name], slack)
    _check_each_alone(function, inputs, upstream, found)


def _assert_same_gradient(name: str, ours: Tensor, theirs: Tensor, slack: float = 0) -> None:
    assert_same({grad_name(name): ours}, {grad_name(name): theirs}, "the reference's", slack)


def _in_float64(function: Function, inputs: Tensors, upstream: Tensors, name: str) -> Tensor | None:
    """The gradient of one input, if the function runs in float64."""
    wide = copies({key: _widened(tensor, torch.float64) for key, tensor in inputs.items()}, requires_grad=[name])
    try:
        outputs = function(wide)
        return gradients(outputs, wide, {key: weight.to(outputs[key].dtype) for key, weight in upstream.items()})[name]
    except (RuntimeError, TypeError, ValueError):
        return None


def _last_place_of_terms(input: Tensor, outputs: Tensors, upstream: Tensors) -> float:
    """The terms of a gradient are about upstream * output / input."""
    terms = (_joined(outputs) * _joined(upstream)).nan_to_num(0, 0, 0)
    return torch.finfo(input.dtype).eps * terms.norm().item() / math.sqrt(input.numel()) / (typical_size(input) or 1.0)


def _check_each_alone(function: Function, inputs: Tensors, upstream: Tensors, found: Tensors) -> None:
    for name, gradient in found.items():
        alone = copies(inputs, requires_grad=[name])
        assert_same(gradients(function(alone), alone, upstream), {name: gradient}, "its gradient beside the others")


def _widest_point(function: Function, inputs: Tensors, outputs: Tensors) -> Tensors:
    """The inputs in the most precise dtype in which the kernels compute the same thing."""
    for real in (torch.float64, torch.float32):
        point = {name: _widened(tensor, real) for name, tensor in inputs.items()}
        try:
            results = function(copies(point))
            assert_same({name: results[name].to(outputs[name].dtype) for name in outputs}, outputs, "")
        except (AssertionError, RuntimeError, TypeError, ValueError):
            continue
        return point
    return inputs


def _widened(tensor: Tensor, real: torch.dtype) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, real)) if is_differentiable(tensor) else tensor


def _real_elements(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj().contiguous()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).view(-1)


def _joined(tensors: Tensors) -> Tensor:
    return torch.cat([_real_elements(tensor).to("cpu", torch.float64) for tensor in tensors.values()])


def _positions(count: int) -> list[int]:
    if count <= MOST_ELEMENTS:
        return list(range(count))
    inner = torch.randperm(count - 2 * END_ELEMENTS, generator=torch.Generator().manual_seed(0)) + END_ELEMENTS
    ends = [*range(END_ELEMENTS), *range(count - END_ELEMENTS, count)]
    return sorted(ends + inner[: MOST_ELEMENTS - len(ends)].tolist())


def _slopes(
    function: Function, point: Tensors, name: str, upstream: Tensors
) -> Iterator[tuple[int, float, float, float]]:
    """For elements of one input: its position, the lesser and the greater one-sided slope, and their rounding error."""
    point = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in point.items()}
    elements = _real_elements(point[name])
    outputs = function(point)
    center, weights = _joined(outputs), _joined(upstream)
    coarsest = max((tensor.dtype for tensor in (point[name], *outputs.values())), key=lambda d: torch.finfo(d).eps)
    output_size = typical_size(center)
    rounding = _OUTPUT_ULPS * torch.finfo(coarsest).eps * weights.abs() * (center.abs() + output_size)
    least_rounding = _OUTPUT_ULPS * torch.finfo(coarsest).eps * output_size
    smallest_size = typical_size(elements) / 8 or 1.0

    for position in _positions(len(elements)):
        value = elements[position].item()
        step = _STEP_BY_BITS[precision_bits(coarsest)] * max(abs(value), smallest_size)
        slopes, noise = [], 0.0
        for moved in (value - step, value + step):
            elements[position] = moved
            distance = elements[position].item() - value
            result = _joined(function(point))
            if result.shape == center.shape and distance:
                changed = result != center
                slopes.append((weights * (result - center))[changed].sum().item() / distance)
                noise = max(noise, (rounding[changed].norm().item() + least_rounding) / abs(distance))
        elements[position] = value
        # Otherwise the step left the function's domain, or changed the size of its result.
        if len(slopes) == 2 and all(map(math.isfinite, slopes)):
            yield position, min(slopes), max(slopes), noise

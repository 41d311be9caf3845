"""A call for each kind of slot, beside the same thing in torch ops."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.testing import assert_close

from tests.sdk.libraries import features, randn


@dataclass
class Case:
    shapes: list
    call: Callable  # from the library and the tensors to a list of tensors
    reference: Callable

    def inputs(self, rows=2):
        """In a shape, None stands for `rows`."""
        return [randn(*(size or rows for size in shape), grad=True) for shape in self.shapes]

    def function(self):
        ops = features()
        return lambda *tensors: self.call(ops, *tensors)


def _cube_a_view(ops, x):
    copy = x.clone()
    ops.cube_(copy[:, 1:])
    return [copy]


def _double_all(ops, x, y, z):
    xs, y = [x.clone(), y.clone()], None if z.dim() == 0 else y.clone()
    return [ops.double_all_(xs, y, z)[2], *xs, *([] if y is None else [y])]


X = (None, 3)
CASES = {
    "plain": Case([X], lambda ops, x: [ops.cube(x)], lambda x: [x**3]),
    "optional": Case([X, (3, 4), (4,)], lambda ops, *args: [ops.linear(*args)], lambda x, w, b: [x @ w + b]),
    "optional_absent": Case([X, (3, 4)], lambda ops, x, w: [ops.linear(x, w)], lambda x, w: [x @ w]),
    "saved": Case([X], lambda ops, x: [ops.sine(x)], lambda x: [x.sin()]),
    "two_outputs": Case([X], lambda ops, x: list(ops.sin_cos(x)), lambda x: [x.sin(), x.cos()]),
    "lists": Case([X, (4,)], lambda ops, x, y: ops.products((x, y), [x, y]), lambda x, y: [x * x, y * y]),
    "list_absent": Case([X, (4,)], lambda ops, x, y: ops.products([x, y]), lambda x, y: [2 * x, 2 * y]),
    "host": Case([X, ()], lambda ops, x, factor: [ops.host_scale(x, factor)], lambda x, factor: [x * factor]),
    "optional_output": Case([X, (4,)], lambda ops, x, y: list(ops.maybe(y, x)), lambda x, y: [x**3, y**3]),
    "output_absent": Case([X], lambda ops, x: [y for y in ops.maybe(None, x) if y is not None], lambda x: [x**3]),
    "in_place": Case([X], _cube_a_view, lambda x: [torch.cat([x[:, :1], x[:, 1:] ** 3], 1)]),
    "in_place_lists": Case([X, (4,), (4,)], _double_all, lambda x, y, z: [z**3, 2 * x, 2 * y, 2 * y]),
    "in_place_absent": Case([X, (4,), ()], _double_all, lambda x, y, z: [z**3, 2 * x, 2 * y]),
    "rule": Case([(None, 1), (3,)], lambda ops, x, y: [ops.add(x, y)], lambda x, y: [x + y]),
    "rule_over_lists": Case(
        [X, X], lambda ops, x, y: ops.products_by_rule([x, y], [y, y]), lambda x, y: [x * y, y * y]
    ),
    "kernel_and_rule": Case([X], lambda ops, x: [ops.kernel_and_rule(x)], lambda x: [x**3]),
}


def loss(outputs):
    return sum(output.sin().sum() for output in outputs)


def assert_trains_like_the_reference(function, case, inputs):
    actual, expected = function(*inputs), case.reference(*inputs)
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(loss(actual), inputs), torch.autograd.grad(loss(expected), inputs))

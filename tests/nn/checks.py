"""Comparing a layer or a patched model with the code that it replaces."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fusedops
from tests.contract.checks import assert_same, upstream
from tests.op_calls import RecordCalls

WIDTH, HIDDEN, HEADS = 16, 40, 2

never_unfused = pytest.mark.filterwarnings("error:fusedops.* runs unfused")


def randomized(module):
    """In float64, with no parameter left at 0 or 1, where a mistake would not show."""
    with torch.no_grad():
        for parameter in module.double().parameters():
            parameter.normal_(std=0.3)
    return module


def patched_copy(module):
    module = copy.deepcopy(module)
    fusedops.patch(module)
    return module


def sample(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def _differentiable(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]


def results(module, *args, **kwargs):
    """The outputs, the gradients of the inputs, and those of the parameters."""
    inputs = _differentiable((args, kwargs))
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for leaf in (*inputs, *parameters):
        leaf.grad = None
    outputs = _differentiable(module(*args, **kwargs))
    torch.autograd.backward(outputs, [upstream(output) for output in outputs])
    return outputs, [leaf.grad for leaf in inputs], [parameter.grad for parameter in parameters]


def assert_matches(ours, theirs, *args, calls, **kwargs):
    """The same results as `theirs`, from as many calls of each operator as `calls` says."""
    with RecordCalls() as record:
        got = results(ours, *args, **kwargs)
    assert {name: record.count(name) for name in calls} == calls
    assert_same(got, results(theirs, *args, **kwargs))

"""An expanded or empty tensor can have any sizes. No product of them may wrap around: a call is refused, or has nothing
to do. Under UBSan (scripts/check_memory.py) an overflow that does no visible harm fails these too."""

import contextlib
import itertools

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.contract.test_tensors import ERRORS
from tests.safety.valid_calls import KERNEL_OPS, valid_calls

# One tensor may have such a size, though no memory holds it. The product of two wraps around to 0.
HUGE = 2**47


def sizes_in(arguments):
    return sorted({size for leaf in tree_leaves(arguments) if torch.is_tensor(leaf) for size in leaf.shape} - {0, 1})


def resized(arguments, new_sizes):
    """With each size replaced wherever it occurs, which gets past the declared shapes. None if torch refuses that."""

    def resize(value):
        if not torch.is_tensor(value) or new_sizes.keys().isdisjoint(value.shape):
            return value
        first = value.flatten()[:1].reshape([1] * value.dim()) if value.numel() else value.new_zeros([1] * value.dim())
        return first.expand([new_sizes.get(size, size) for size in value.shape])

    with contextlib.suppress(RuntimeError):
        return tree_map(resize, arguments)


@pytest.fixture
def calls(name, device):
    """One for each set of shapes."""
    calls = tree_map_only(torch.Tensor, torch.Tensor.detach, valid_calls(KERNEL_OPS[name], device))
    return list({str(tree_map_only(torch.Tensor, lambda t: t.shape, call)): call for call in calls}.values())


@pytest.mark.parametrize("name", KERNEL_OPS)
def test_a_size_past_any_memory_is_refused(name, calls):
    tried = 0
    for call, size in itertools.product(calls, (2**48 + 1, 2**61, 2**63 - 1)):
        for old, other in itertools.product(sizes_in(call), (0, 1)):
            if arguments := resized(call, dict.fromkeys(sizes_in(call), other) | {old: size}):
                tried += 1
                with pytest.raises(RuntimeError, match=rf"is too large: .*{size}"):
                    KERNEL_OPS[name](*arguments)
    assert tried


@pytest.mark.parametrize("name", KERNEL_OPS)
def test_products_of_sizes_do_not_wrap_around(name, calls):
    for call in calls:
        sizes = sizes_in(call)
        for (first, second), size, others in itertools.product(
            itertools.permutations(sizes, 2), (HUGE, 0), ({}, dict.fromkeys(sizes, 1))
        ):
            if not (arguments := resized(call, others | {first: HUGE, second: size})):
                continue
            try:
                outputs = KERNEL_OPS[name](*arguments)
            except (*ERRORS, MemoryError) as error:
                assert "CUDA error" not in str(error) and "INTERNAL ASSERT" not in str(error)
            else:
                assert size == 0, "no kernel can have done that much work"
                assert all(output.numel() < HUGE for output in tree_leaves(outputs) if output is not None)

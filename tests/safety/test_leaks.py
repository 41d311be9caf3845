"""Repeated calls leave memory flat. The allocators' own counts show a leak of a few bytes a call."""

import ctypes
import gc
import sys

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.contract.case import all_cases
from tests.contract.checks import gradients, upstream
from tests.safety.valid_calls import KERNEL_OPS, THOROUGH, valid_calls

CALLS = 100_000 if THOROUGH else 500
LIBC = ctypes.CDLL(None)

pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="reads glibc's count of allocated bytes")


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def bytes_in_use():
    """Python's small objects bypass malloc, and take at least 16 bytes each."""
    gc.collect()
    LIBC.mallinfo2.restype = MallocInfo
    info = LIBC.mallinfo2()
    return info.in_use + info.mapped + 16 * sys.getallocatedblocks()


def assert_flat(call):
    """A leak shows in every stretch of calls, and a cache that fills does not. No allocation is under 16 bytes."""
    growth = []
    gc.freeze()  # Or each collection would walk all of torch.
    for _ in range(5):
        before = bytes_in_use()
        for _ in range(CALLS // 5):
            call()
        growth.append((bytes_in_use() - before) / (CALLS // 5))
    gc.unfreeze()
    assert min(growth[1:]) < (0.5 if THOROUGH else 8), f"bytes for each call: {growth}"


def test_a_leak_would_be_seen():
    with pytest.raises(AssertionError, match="bytes for each call"):
        assert_flat(lambda: LIBC.malloc(1))


@pytest.mark.parametrize("name", KERNEL_OPS)
def test_calls_of_a_kernel(name):
    arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, valid_calls(KERNEL_OPS[name], "cpu")[0])
    assert_flat(lambda: KERNEL_OPS[name](*arguments))


@pytest.mark.parametrize("name", KERNEL_OPS)
def test_refused_calls(name):
    arguments = tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(torch.int8), valid_calls(KERNEL_OPS[name], "cpu")[0]
    )

    def refused():
        with pytest.raises(RuntimeError):
            KERNEL_OPS[name](*arguments)

    assert_flat(refused)


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_training_steps(case):
    arguments = case.arguments(dtype=torch.float32) | dict(case.dropout or {})
    grad_out = upstream(case.function(**arguments))
    assert_flat(lambda: gradients(case.function(**arguments), arguments, grad_out))

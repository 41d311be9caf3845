"""Hypothesis spoils valid calls, in several ways at once, and sends them straight to torch.ops. Under the sanitizers
(scripts/check_memory.py) a stray access fails these too."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.contract.test_tensors import ERRORS, LAYOUTS, wrong_values
from tests.safety.valid_calls import KERNEL_OPS, THOROUGH, valid_calls

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.bool]


def tensors_in(arguments):
    return [leaf for leaf in tree_leaves(arguments) if torch.is_tensor(leaf)]


def change_one(draw, arguments, change):
    index = draw(st.integers(0, len(arguments) - 1))
    return [*arguments[:index], change(arguments[index]), *arguments[index + 1 :]]


def replace(draw, arguments):
    return change_one(draw, arguments, lambda value: draw(st.sampled_from(list(wrong_values(value)))))


def restride(draw, arguments):
    layout = LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))]
    return tree_map_only(torch.Tensor, lambda t: layout(t) if t.is_floating_point() and t.dim() else t, arguments)


def resize(draw, arguments):
    """The same size everywhere at once, which gets past the declared shapes to the kernel's own checks."""
    old = draw(st.sampled_from(sorted({1, *(size for tensor in tensors_in(arguments) for size in tensor.shape)} - {0})))
    new = draw(st.sampled_from([0, 1, old - 1, old + 1, min(2 * old + 1, 50)]))

    def resized(value):
        for axis, size in enumerate(value.shape if torch.is_tensor(value) else ()):
            if size == old:
                value = value.index_select(axis, torch.arange(new, device=value.device) % old)
        return new if type(value) is int and value == old else value

    return tree_map(resized, arguments)


def retype(draw, arguments):
    old, new = (
        draw(st.sampled_from([tensor.dtype for tensor in tensors_in(arguments)] or DTYPES)),
        draw(st.sampled_from(DTYPES)),
    )
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, arguments)


def as_bytes(arguments):
    return [
        tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()
        for tensor in tensors_in(arguments)
    ]


@pytest.mark.parametrize("name", KERNEL_OPS)
def test_a_wrong_call_is_refused_or_harmless(name, device):
    op = KERNEL_OPS[name]
    if device.type == "cuda" and any(argument.name == "target" for argument in op._schema.arguments):
        pytest.skip("a target out of range stops a GPU, as in torch")
    calls = tree_map_only(torch.Tensor, torch.Tensor.detach, valid_calls(op, device))
    needs_index = [argument.name for argument in op._schema.arguments].index("needs")
    outcomes = set()

    @settings(max_examples=1500 if THOROUGH else 40)
    @given(st.data())
    def spoil(data):
        arguments = list(calls[data.draw(st.integers(0, len(calls) - 1))])
        arguments[needs_index] ^= data.draw(st.just(0) | st.integers(-1, 2**12))
        for change in data.draw(st.lists(st.sampled_from([resize, retype, restride, replace]), min_size=1, max_size=3)):
            arguments = change(data.draw, arguments)
        before = as_bytes(arguments)
        try:
            op(*arguments)
            outcomes.add("ran")
        except ERRORS as error:
            outcomes.add("refused")
            assert "CUDA error" not in str(error) and "INTERNAL ASSERT" not in str(error)
        assert as_bytes(arguments) == before

    spoil()
    assert outcomes == {"ran", "refused"}

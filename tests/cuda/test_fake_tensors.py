"""The Python side of a CUDA call, on fake tensors: the emulator's tensors are on the CPU, and never reach it."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.contract.case import all_cases, floats

CASES = {case.name: case for case in all_cases()}


@pytest.fixture
def cuda_autocast():
    """`torch.autocast` turns itself off where there is no GPU."""
    torch.set_autocast_enabled("cuda", True)
    yield
    torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("data_dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("name", "options"),
    [("feedforward", {}), ("feedforward", {"pre_layer_norm": True}), ("gate_attention", {})],
    ids=str,
)
def test_cuda_autocast_gives_the_dtypes_of_the_unfused_code(name, options, data_dtype, cuda_autocast):
    case = CASES[name]
    arguments = case.arguments(**options)
    with FakeTensorMode(), torch.no_grad():
        for key, value in floats(arguments).items():
            dtype = data_dtype if key == case.data else torch.float32
            arguments[key] = torch.empty(value.shape, dtype=dtype, device="cuda")
        got, expected = case.function(**arguments | dict(case.dropout or {})), case.reference(**arguments)
    assert (got.device, got.dtype, got.shape) == (expected.device, expected.dtype, expected.shape)

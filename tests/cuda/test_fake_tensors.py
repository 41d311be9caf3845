"""The Python side of a CUDA call, on fake tensors: the emulator's tensors are on the CPU, and never reach it."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.contract.case import floats
from tests.ops.feedforward.cases import CASES


@pytest.fixture
def cuda_autocast():
    """`torch.autocast` turns itself off where there is no GPU."""
    torch.set_autocast_enabled("cuda", True)
    yield
    torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("data_dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("pre_layer_norm", [False, True])
def test_cuda_autocast_gives_the_dtypes_of_the_unfused_code(pre_layer_norm, data_dtype, cuda_autocast):
    """Unlike the CPU's autocast, CUDA's runs a layer norm in float32."""
    case = CASES[0]
    arguments = case.arguments(pre_layer_norm=pre_layer_norm)
    with FakeTensorMode(), torch.no_grad():
        for key, value in floats(arguments).items():
            dtype = data_dtype if key == case.data else torch.float32
            arguments[key] = torch.empty(value.shape, dtype=dtype, device="cuda")
        got, expected = case.function(**arguments | dict(case.dropout or {})), case.reference(**arguments)
    assert (got.device, got.dtype, got.shape) == (expected.device, expected.dtype, expected.shape)

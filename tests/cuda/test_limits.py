"""Sizes at which the CUDA kernels meet a limit of the hardware."""

import pytest
import torch

from tests.contract.case import all_cases
from tests.contract.checks import DTYPES, assert_as_accurate_as_torch

pytestmark = pytest.mark.cuda_kernels

CASES = {case.name: case for case in all_cases()}


@pytest.mark.parametrize("head_width", [32, 64, 128])
@pytest.mark.parametrize(("dtype", "gpu"), [("float64", "sm_75"), ("float32", "sm_75"), ("bfloat16", "sm_86")])
def test_attention_fits_the_gpus_with_the_least_shared_memory(head_width, dtype, gpu, device, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_EMULATED_GPU", gpu)
    case = CASES["gate_attention"]
    assert_as_accurate_as_torch(case, case.arguments(device, DTYPES[dtype], length=20, width=40, head_width=head_width))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_the_gru_fits_the_gpus_with_the_least_shared_memory(dtype, device, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_EMULATED_GPU", "sm_75")
    assert_as_accurate_as_torch(
        CASES["gru"], CASES["gru"].arguments(device, DTYPES[dtype], batch=2, length=2, width=140)
    )


def test_attention_in_a_half_type_names_the_gpu_that_it_needs(device, monkeypatch):
    if device.type == "cuda":
        pytest.skip("only the emulator can pose as another GPU")
    monkeypatch.setenv("FUSEDOPS_EMULATED_GPU", "sm_75")
    case = CASES["gate_attention"]
    with pytest.raises(RuntimeError, match=r"gate_attention: bfloat16 and float16 need .* capability 8.0"):
        case.function(**case.arguments(device, torch.float16))


def test_more_lengths_than_the_arguments_of_one_launch_hold(device):
    arguments = CASES["gru"].arguments(device, torch.float64, batch=500, length=2, width=2)
    assert_as_accurate_as_torch(CASES["gru"], arguments)

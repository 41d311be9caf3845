"""Sizes at which the CUDA kernels meet a limit of the hardware."""

import pytest
import torch

from tests.contract.case import all_cases
from tests.contract.checks import DTYPES, assert_as_accurate_as_torch

pytestmark = pytest.mark.cuda_kernels

CASES = {case.name: case for case in all_cases()}


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "sizes"),
    [("gate_attention", {"head_width": 64}), ("gru", {"batch": 2, "length": 2, "width": 140})],
    ids=["gate_attention", "gru"],
)
def test_kernels_fit_the_gpus_with_the_least_shared_memory(name, sizes, dtype, device, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_EMULATED_GPU", "sm_86")
    assert_as_accurate_as_torch(CASES[name], CASES[name].arguments(device, DTYPES[dtype], **sizes))


def test_more_lengths_than_the_arguments_of_one_launch_hold(device):
    arguments = CASES["gru"].arguments(device, torch.float64, batch=500, length=2, width=2)
    assert_as_accurate_as_torch(CASES["gru"], arguments)

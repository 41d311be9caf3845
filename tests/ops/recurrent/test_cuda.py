"""Sizes at which the recurrent CUDA kernels meet a limit of the hardware."""

import pytest
import torch

from tests.contract.checks import DTYPES, assert_as_accurate_as_torch
from tests.ops.gru.cases import GRU
from tests.ops.lstm.cases import LSTM
from tests.ops.recurrent.cells import each_cell

pytestmark = pytest.mark.cuda_kernels


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_the_gru_fits_the_gpus_with_the_least_shared_memory(dtype, device, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_EMULATED_GPU", "sm_75")
    assert_as_accurate_as_torch(GRU, GRU.arguments(device, DTYPES[dtype], batch=2, length=2, width=140))


def test_the_lstms_partial_sums_fit_the_least_shared_memory(device, monkeypatch):
    """Blocks of four sequences, with as many splits of the depth as there are threads for."""
    monkeypatch.setenv("FUSEDOPS_EMULATED_GPU", "sm_75")
    assert_as_accurate_as_torch(LSTM, LSTM.arguments(device, torch.float16, batch=14, length=2, width=128))


def test_more_lengths_than_the_arguments_of_one_launch_hold(device):
    arguments = GRU.arguments(device, torch.float64, batch=500, length=2, width=2)
    assert_as_accurate_as_torch(GRU, arguments)


@each_cell
@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.float32, {"batch": 14, "length": 3, "width": 36}),
        (torch.float64, {"batch": 5, "length": 2, "width": 100}),
        (torch.float64, {"batch": 1, "length": 2, "width": 350}),
        (torch.bfloat16, {"batch": 3, "length": 2, "width": 515}),
        (torch.float16, {"batch": 2, "length": 2, "width": 515}),
    ],
    ids=["full_blocks", "weights_partly_on_chip", "step_by_step", "step_by_step_bfloat16", "step_by_step_float16"],
)
def test_each_path(case, options, dtype, sizes, device):
    assert_as_accurate_as_torch(case, case.arguments(device, dtype, **sizes | options))

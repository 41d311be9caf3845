"""The time loop that the recurrent operators share, with each of their cells."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fusedops
from tests.contract.checks import assert_as_accurate_as_torch, assert_identical, assert_same, results, threads
from tests.ops.gru.cases import GRU
from tests.ops.recurrent.cells import each_cell
from tests.ops.recurrent.layers import as_one_tensor


@each_cell
@pytest.mark.parametrize("length", [0, 1, 4])
def test_formula(case, options, length):
    name = case.name.removesuffix("_v2")
    formula = getattr(importlib.import_module(f"fusedops.ops.{name.removesuffix('_layer')}.formula"), name)
    function = formula if case is GRU else lambda **arguments: as_one_tensor(*formula(**arguments))
    arguments = case.arguments(batch=5, length=length, **options)
    assert_same(results(function, arguments), results(case.function, arguments))


@each_cell
@pytest.mark.cpu_kernels
@pytest.mark.parametrize(
    "sizes",
    [{"batch": 2, "width": 210}, {"batch": 27, "width": 150}, {"batch": 205, "width": 20}],
    ids=["team_splits_the_state", "teams_of_groups", "several_groups_for_each_thread"],
)
def test_ways_to_split_the_work(case, options, sizes, device):
    arguments = case.arguments(device, length=4, **sizes | options)
    expected = results(case.reference, arguments)
    for count in (1, 2, 5):
        with threads(count):
            assert_same(results(case.function, arguments), expected)


@each_cell
@pytest.mark.cpu_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("batch", [2, 70])
def test_wide_half_weights(case, options, dtype, batch, device):
    """A few sequences read the weights as they are, and many may go through torch's product."""
    assert_as_accurate_as_torch(case, case.arguments(device, dtype, batch=batch, length=3, width=300, **options))


def test_teams_finish_with_more_threads_than_cores():
    arguments = GRU.arguments(dtype=torch.float32, batch=1, length=50, width=256)

    def run(count):
        with threads(count), torch.no_grad():
            return fusedops.gru(**arguments)

    expected = run(1)
    with threads(4), ThreadPoolExecutor(3) as pool:
        assert_identical(list(pool.map(run, [4] * 6)), [expected] * 6)

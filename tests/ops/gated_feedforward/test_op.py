import dataclasses
from unittest import mock

import pytest
import torch

from benchmarks.harness.memory import saved_bytes
from fusedops import fused_gated_feedforward
from tests.contract.case import floats
from tests.contract.checks import DTYPES, assert_as_accurate_as_torch, assert_same, results, threads, with_seeds
from tests.ops.gated_feedforward.cases import CASE


def seeded(**arguments):
    torch.manual_seed(5)
    return fused_gated_feedforward(**arguments)


def seeded_formula(**arguments):
    with mock.patch("fusedops.runtime.calling.formula.formula_devices", ("cpu", "cuda")):
        return seeded(**arguments)


WITH_DROPOUT = dataclasses.replace(CASE, function=seeded, reference=seeded_formula)


@pytest.mark.parametrize("dtype", DTYPES)
@with_seeds()
def test_dropout_is_the_formulas(dtype, device):
    arguments = CASE.arguments(device, DTYPES[dtype], length=37, width=24, hidden=523, dropout_rate=0.25)
    assert_as_accurate_as_torch(WITH_DROPOUT, arguments)


@pytest.mark.cpu_kernels
def test_rows_in_several_chunks(device):
    arguments = CASE.arguments(batch=1, length=1100, width=3, hidden=600, dropout_rate=0.25)
    expected = results(seeded_formula, arguments)
    with threads(3):
        assert_same(results(seeded, arguments), expected)
    with torch.no_grad():
        assert_same(seeded(**arguments), expected["out"])


@pytest.mark.parametrize("empty", ["width", "hidden", "out_width"])
def test_one_width_of_0(empty, device):
    arguments = CASE.arguments(device, **{"hidden": 12, "out_width": 5, empty: 0})
    assert_same(results(CASE.function, arguments), results(CASE.reference, arguments))


def test_a_rate_of_1_leaves_the_last_bias():
    arguments = CASE.arguments(dropout_rate=1.0)
    assert_same(results(CASE.function, arguments), results(CASE.reference, arguments))


def test_only_the_two_products_and_the_masks_bits_are_kept():
    arguments = CASE.arguments(length=16, hidden=40, dropout_rate=0.1)
    kept = saved_bytes(lambda: CASE.function(**arguments), list(floats(arguments).values()))
    assert kept == 2 * (2 * 16 * 40 * 8) + 2 * 16 * 40 / 8

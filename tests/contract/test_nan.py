"""A NaN or an infinity stays in its sample and in its call, whatever padding and scratch memory they share."""

import math

import pytest
import torch

from tests.contract.case import convert
from tests.contract.checks import DTYPES, assert_identical, results

# Less than half a vector wide, and a ragged number of vectors. Neither length fills its last tile.
SIZES = {"narrow": {"batch": 4, "length": 35, "width": 3}, "wide": {"batch": 3, "length": 7, "width": 37}}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sizes", SIZES)
def test_a_nan_stays_in_its_sample(case, variant, sizes, dtype, device):
    for spoiler, place in [(math.nan, 0), (math.inf, 0), (math.nan, -1)]:
        arguments = case.arguments(device, DTYPES[dtype], **SIZES[sizes] | variant)
        data = arguments[case.data].detach()
        data[(place,) * data.dim()] = spoiler
        got = results(case.function, arguments)
        data[(place,) * data.dim()] = math.nan  # so that the reference shows all that this element can reach
        expected = results(case.reference, convert(arguments, dtype=torch.float64))
        assert expected[case.data].isfinite().any()
        for name, result in got.items():
            is_clean = expected[name].isfinite()
            if name not in ("out", case.data):  # within a sample, where zero times NaN happens depends on the tiles
                is_clean = is_clean.reshape(len(is_clean), -1).all(1)
            assert result[is_clean].isfinite().all(), (name, spoiler, place)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sizes", SIZES)
def test_a_nan_stays_in_its_call(case, sizes, dtype, device):
    arguments = case.arguments(device, DTYPES[dtype], **SIZES[sizes])
    before = results(case.function, arguments)
    spoiled = case.arguments(device, DTYPES[dtype], batch=5, length=40, width=48)
    spoiled[case.data].detach().fill_(math.nan)
    results(case.function, spoiled)
    assert_identical(results(case.function, arguments), before)

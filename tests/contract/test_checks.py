"""The accuracy check must itself fail on a wrong gradient."""

import dataclasses

import pytest
import torch

from tests.contract.checks import MEDIUM, assert_as_accurate_as_torch
from tests.ops.feedforward.cases import CASES

(CASE,) = CASES


def with_scaled_gradient(name, factor):
    """The unfused code, but for one gradient."""

    def function(**arguments):
        alias = arguments[name].view_as(arguments[name])
        alias.register_hook(lambda grad: grad * factor)
        return CASE.reference(**arguments | {name: alias})

    return dataclasses.replace(CASE, function=function)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_small_gradient_may_not_be_zero(dtype):
    arguments = CASE.arguments(dtype=dtype, **MEDIUM)
    arguments["linear2_weight"].detach().mul_(2**-30)
    assert_as_accurate_as_torch(with_scaled_gradient("linear1_bias", 1), arguments)
    with pytest.raises(AssertionError, match="linear1_bias: error"):
        assert_as_accurate_as_torch(with_scaled_gradient("linear1_bias", 0), arguments)


def test_many_roundings_do_not_excuse_a_slight_error():
    arguments = CASE.arguments(dtype=torch.float32, **MEDIUM | {"hidden": 2})
    with pytest.raises(AssertionError, match="linear1_bias: error"):
        assert_as_accurate_as_torch(with_scaled_gradient("linear1_bias", 1 + 2e-5), arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gradients_are_compared_at_kinks(dtype):
    arguments = CASE.arguments(dtype=dtype, activation="relu", **MEDIUM)
    assert_as_accurate_as_torch(with_scaled_gradient("linear1_weight", 1), arguments)
    with pytest.raises(AssertionError, match="linear1_weight: error"):
        assert_as_accurate_as_torch(with_scaled_gradient("linear1_weight", 1.03), arguments)

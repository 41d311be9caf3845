"""Compares results, within what their dtype allows."""

from collections.abc import Mapping

import torch
from torch import Tensor

# Relative, and far enough above rounding to allow another order of summation. float64 allows for `float` attributes.
_TOLERANCE_BY_BITS = {64: 1e-6, 32: 1e-4, 16: 2e-2, 8: 0.25}
# Values that are smaller on average are taken for cancellation, whose error does not shrink with them.
_SMALLEST_SCALE = 1e-3


def precision_bits(dtype: torch.dtype) -> int:
    return torch.finfo(dtype).bits


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCE_BY_BITS[precision_bits(dtype)] if dtype.is_floating_point or dtype.is_complex else 0.0


def typical_size(tensor: Tensor) -> float:
    """The mean magnitude of the finite elements."""
    magnitudes = tensor.detach().to("cpu", torch.complex128 if tensor.is_complex() else torch.float64).abs()
    finite = magnitudes[magnitudes.isfinite()]
    return finite.mean().item() if finite.numel() else 0.0


def assert_same(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], source: str, slack: float = 0) -> None:
    """`source` says where the expected values come from. `slack` adds to the absolute tolerance."""
    if actual.keys() != expected.keys():
        raise AssertionError(f"the op gives {', '.join(actual)}, but {source} gives {', '.join(expected)}")
    for name, wanted in expected.items():
        rtol = tolerance(actual[name].dtype)
        atol = rtol * max(typical_size(wanted), _SMALLEST_SCALE) + slack
        try:
            torch.testing.assert_close(actual[name], wanted, rtol=rtol, atol=atol, equal_nan=True, check_device=False)
        except AssertionError as error:
            raise AssertionError(f"`{name}` differs from {source}. {error}") from None

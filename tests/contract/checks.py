"""Running a case, and comparing what comes out."""

import contextlib
import functools
import random
import statistics
from dataclasses import astuple, dataclass, replace
from unittest import mock

import torch

from tests.contract.case import convert, floats

DTYPES = {"float64": torch.float64, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Several vectors wide and several tiles tall, with a ragged edge each way.
MEDIUM = {"batch": 3, "length": 19, "width": 40}
# Enough work to be split among threads.
LARGE = {"batch": 5, "length": 67, "width": 96}
# How many roundings of the inputs it takes for the mean error of a single element not to be a matter of luck.
DRAWS = 32


def upstream(out):
    """A fixed upstream gradient that every dtype holds exactly."""
    values = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return (values.mul(16).round() / 16).to(out.device, out.dtype)


def gradients(out, arguments, grad_out=None, **options):
    """By name, for each tensor that requires grad. Zeros where the result does not depend on it."""
    leaves = {name: value for name, value in floats(arguments).items() if value.requires_grad}
    if not out.requires_grad:  # a reference may skip all its work for an empty input
        assert out.numel() == 0
        return {name: torch.zeros_like(value) for name, value in leaves.items()}
    grad_out = upstream(out) if grad_out is None else grad_out
    grads = torch.autograd.grad(out, list(leaves.values()), grad_out, materialize_grads=True, **options)
    return dict(zip(leaves, grads, strict=True))


def results(function, arguments):
    """The output, under "out", and every gradient."""
    out = function(**arguments)
    return {"out": out.detach(), **gradients(out, arguments)}


def of_tensors(function, arguments, names=None):
    """The function with some of its floating-point tensors positional and all else fixed, and those tensors."""
    names = list(floats(arguments) if names is None else names)

    def positional(*tensors):
        return function(**(arguments | dict(zip(names, tensors, strict=True))))

    return positional, tuple(arguments[name] for name in names)


def assert_same(got, expected, **options):
    """Equal but for the order of float64 sums."""
    torch.testing.assert_close(got, expected, atol=1e-10, rtol=1e-10, check_device=False, **options)


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


def _largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


@dataclass(frozen=True)
class Errors:
    """Of one tensor, against float64."""

    ours: float
    torchs: float
    last_place: float

    def bound(self, ulps):
        return 2 * self.torchs + ulps * self.last_place


def _errors(case, arguments, autocast):
    """By name. There are none in float64, which has to be exact."""
    in_context = torch.autocast(arguments[case.data].device.type, torch.bfloat16, enabled=autocast)
    got = results(in_context(case.function), arguments)
    unfused = results(in_context(case.reference), arguments)
    exact = results(case.reference, convert(arguments, dtype=torch.float64))
    dtype = torch.bfloat16 if autocast else got["out"].dtype
    if dtype == torch.float64:
        assert_same(got, exact, equal_nan=True)  # the mean of no rows is NaN
        return {}
    errors = {}
    for name in exact:
        assert (got[name].shape, got[name].dtype) == (unfused[name].shape, unfused[name].dtype), name
        # Rounding puts a few elements on the wrong side of a kink, and not the same few in each implementation.
        by_norm = name != "out" and dtype.itemsize == 2 and case.has_kink(arguments)
        size = torch.linalg.vector_norm if by_norm else _largest
        usable = unfused[name].isfinite()
        ours, torchs = (float(size((values[name] - exact[name])[usable])) for values in (got, unfused))
        # Below the smallest normal number, the last place stops shrinking.
        last_place = torch.finfo(dtype).eps / 2 * max(float(size(exact[name])), torch.finfo(dtype).smallest_normal)
        errors[name] = Errors(ours, torchs, last_place)
    return errors


def _rounded_anew(arguments, seed):
    """Each tensor times a factor just under 1. That changes every rounding, and keeps zeros, infinities and ties."""
    factors = random.Random(seed)
    return arguments | {
        name: (value.detach() * factors.uniform(0.9, 1)).requires_grad_(value.requires_grad)
        for name, value in floats(arguments).items()
    }


def assert_as_accurate_as_torch(case, arguments, *, ulps=4, autocast=False, only=None):
    """Against float64, our error is at most twice the unfused code's, plus `ulps` units in the last place.

    Each tensor is measured against its own size, so a small gradient is held as closely as a large one. Where a few
    roundings decide the error, as in a short bias or a gradient of low rank, torch's can be small by luck, which
    differs from CPU to CPU. So a miss is judged again beside many roundings of the same arguments: the bound has to
    hold for the mean errors, and for our error on these arguments against torch's worst.
    """
    errors_of_draw = functools.cache(lambda seed: _errors(case, _rounded_anew(arguments, seed), autocast))
    for name, first in _errors(case, arguments, autocast).items():
        if (only and name not in only) or first.ours <= first.bound(ulps):
            continue
        draws = [first, *(errors_of_draw(seed)[name] for seed in range(1, DRAWS))]
        mean = Errors(*map(statistics.fmean, zip(*map(astuple, draws), strict=True)))
        for errors in (mean, replace(first, torchs=max(each.torchs for each in draws))):
            bound = errors.bound(ulps)
            assert errors.ours <= bound, (
                f"{name}: error {errors.ours:.3g}, torch's {errors.torchs:.3g}, allowed {bound:.3g}"
            )


def with_seeds():
    """Eager calls on the CPU then draw seeds, as a graph and a GPU do, and not torch's masks."""
    return mock.patch("fusedops.ops._masks.takes_seeds", lambda x: True)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)

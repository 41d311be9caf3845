"""Drawn declarations, sizes, strides and dtypes, against the same maths in plain torch."""

import random
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad

from tests.elementwise.drawn import DECLARATIONS, draw_tensor, dtype_of

DTYPES = (torch.float64, torch.float32, torch.float32, torch.bfloat16, torch.float16)
declarations = pytest.mark.parametrize("declaration", DECLARATIONS, ids=lambda declaration: declaration.name)


def assert_near(actual, expected, context):
    """One rounding to the result's dtype, beside float32's or float64's error in the largest element."""
    for got, want in zip(actual, expected, strict=True):
        working = 1e-12 if got.dtype == torch.float64 else 2e-5
        # Terms of about 1 may cancel, so the floor is 8 of their roundings in float32.
        scale = 0.05 + (want.abs().max().item() if want.numel() else 0)
        rtol = torch.finfo(got.dtype).eps
        want = want.to(got.dtype).double() if scale > torch.finfo(got.dtype).max else want.double()
        torch.testing.assert_close(
            got.double().cpu(), want, rtol=rtol, atol=working * scale, msg=lambda text: f"{context}\n{text}"
        )


class Case:
    """`ours` and `theirs` take the inputs that vary, as `ours_at` and `theirs_at` give them."""

    def __init__(self, ops, backend, declaration, seed, dtype):
        self.rng = rng = random.Random(f"{declaration.name} {seed}")
        self.device = backend.tensor_device
        self.sizes = declaration.draw_sizes(rng, 2_000 if backend.name == "emulated" else 60_000)
        self.arguments = declaration.draw_arguments(rng, self.sizes, dtype)
        floating = [index for index, each in enumerate(self.arguments) if each is not None and each.is_floating_point()]
        self.varying = sorted(rng.sample(floating, rng.choice([len(floating), rng.randint(1, len(floating))])))
        self.ours = partial(self._call, getattr(ops, declaration.name), self.device)
        self.theirs = partial(self._call, partial(declaration.reference, self.sizes), "cpu")
        self.ours_at = [self.arguments[index].to(self.device).requires_grad_() for index in self.varying]
        self.theirs_at = [self.arguments[index].detach().double().requires_grad_() for index in self.varying]
        self.context = f"{declaration.source()}{self.sizes} {dtype} varying {self.varying}"

    def _call(self, function, device, *varying):
        given = dict(zip(self.varying, varying, strict=True))
        fixed = [each if each is None else each.detach().to(device) for each in self.arguments]
        return function(*(given.get(index, each) for index, each in enumerate(fixed)))

    def like(self, tensors):
        """Random tensors for our side, and the same for theirs."""
        drawn = [draw_tensor(self.rng, each.shape, each.dtype) for each in tensors]
        return [each.to(self.device) for each in drawn], [each.double() for each in drawn]


def gradients(outputs, inputs, upstream, **options):
    pairs = [(output, each) for output, each in zip(outputs, upstream, strict=True) if output.requires_grad]
    if not pairs:
        return [torch.zeros_like(each) for each in inputs]
    outputs, upstream = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True, **options)


@declarations
def test_values_and_gradients(ops, backend, declaration):
    for seed, dtype in enumerate(DTYPES):
        case = Case(ops, backend, declaration, seed, dtype)
        ours, theirs = case.ours(*case.ours_at), case.theirs(*case.theirs_at)
        assert [each.dtype for each in ours] == [dtype_of(slot, dtype) for slot in declaration.outputs]
        assert_near(ours, theirs, case.context)

        used = case.rng.sample(range(len(ours)), case.rng.randint(1, len(ours)))
        ours, theirs = [ours[index] for index in used], [theirs[index] for index in used]
        for_ours, for_theirs = case.like(ours)
        expected = gradients(theirs, case.theirs_at, for_theirs)
        assert_near(gradients(ours, case.ours_at, for_ours), expected, case.context)


def tangents(function, inputs, directions):
    with forward_ad.dual_level(), torch.no_grad():
        outputs = function(*map(forward_ad.make_dual, (each.clone() for each in inputs), directions))
        found = [forward_ad.unpack_dual(each).tangent for each in outputs]
    return [torch.zeros_like(output) if each is None else each for output, each in zip(outputs, found, strict=True)]


@declarations
def test_forward_mode(ops, backend, declaration):
    for seed, dtype in enumerate(DTYPES[::2]):
        case = Case(ops, backend, declaration, f"forward {seed}", dtype)
        for_ours, for_theirs = case.like(case.ours_at)
        expected = tangents(case.theirs, case.theirs_at, for_theirs)
        assert_near(tangents(case.ours, case.ours_at, for_ours), expected, case.context)


@pytest.mark.parametrize("declaration", [each for each in DECLARATIONS if not each.is_scan], ids=lambda each: each.name)
def test_second_derivatives_of_a_map(ops, backend, declaration):
    for seed, dtype in enumerate(DTYPES[:2]):
        case = Case(ops, backend, declaration, f"second {seed}", dtype)
        outputs = case.ours(*case.ours_at), case.theirs(*case.theirs_at)
        upstreams, directions = case.like(outputs[0]), case.like(case.ours_at)
        found = []
        for output, at, upstream, direction in zip(
            outputs, (case.ours_at, case.theirs_at), upstreams, directions, strict=True
        ):
            upstream = [each.detach().requires_grad_() for each in upstream]
            found.append(gradients(gradients(output, at, upstream, create_graph=True), [*at, *upstream], direction))
        assert_near(*found, case.context)

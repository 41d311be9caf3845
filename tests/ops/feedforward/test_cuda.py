"""The feed-forward's CUDA kernels, at the sizes where they change their ways."""

import dataclasses
from unittest import mock

import pytest
import torch

import fusedops
from fusedops.build import backends
from fusedops.ops import _builtin
from tests.contract.checks import DTYPES, assert_as_accurate_as_torch, with_seeds
from tests.ops.feedforward.cases import ACTIVATIONS, CASES

pytestmark = pytest.mark.cuda_kernels


def seeded(**arguments):
    torch.manual_seed(5)
    return fusedops.fused_feedforward(**arguments)


def seeded_formula(**arguments):
    with mock.patch("fusedops.runtime.calling.formula.formula_devices", ("cpu", "cuda")):
        return seeded(**arguments)


WITH_DROPOUT = dataclasses.replace(CASES[0], function=seeded, reference=seeded_formula)
SIZES = {
    "rows-past-one-wave": {"length": 131, "width": 24, "hidden": 40},
    "three-warps-and-column-tiles": {"length": 21, "width": 523, "hidden": 515},
    "widest-row-in-registers": {"length": 7, "width": 4096, "hidden": 3},
    "wide-and-unaligned": {"length": 7, "width": 4107, "hidden": 17},
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pre_layer_norm", [False, True], ids=["post", "pre"])
@pytest.mark.parametrize("sizes", SIZES)
@with_seeds()
def test_matches_the_formula_with_dropout(sizes, pre_layer_norm, dtype, device):
    options = {"pre_layer_norm": pre_layer_norm, "dropout1_rate": 0.25, "dropout2_rate": 0.1, **SIZES[sizes]}
    assert_as_accurate_as_torch(WITH_DROPOUT, WITH_DROPOUT.arguments(device, DTYPES[dtype], batch=1, **options))


def test_masks_are_those_of_the_cpu(device):
    def mask(on):
        seed = torch.tensor(0x123456789ABCDEF, device=on)
        return torch.ops.fusedops.dropout_add_norm(torch.ones(37, 301, device=on), seed=seed, dropout_rate=0.4).cpu()

    on_cuda = mask(device)
    _builtin.select_backend(backends.default_backend("cpu"))
    assert torch.equal(on_cuda, mask("cpu"))
    assert on_cuda.mean().item() == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_of_half_types_are_right_to_the_last_place(activation, dtype, device):
    """The kernels approximate exp and erf, so every value from 2^-10 to 64 is tried, with either sign."""
    every = torch.arange(2**16).to(torch.int16).view(dtype)
    x = every[(every.abs() >= 2**-10) & (every.abs() < 64)].view(-1, 32).to(device).requires_grad_()
    identity = torch.eye(32, dtype=dtype, device=device)
    options = {"activation": activation, "training": False, "layer_norm": False, "add_residual": False}
    out = fusedops.fused_feedforward(x, identity, identity, **options)
    exact_x = x.detach().double().requires_grad_()
    exact = ACTIVATIONS[activation](exact_x)
    got = out, *torch.autograd.grad(out.sum(), x)
    expected = exact, *torch.autograd.grad(exact.sum(), exact_x)
    torch.testing.assert_close(got, expected, rtol=torch.finfo(dtype).eps, atol=1e-6, check_dtype=False)

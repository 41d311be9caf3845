"""What the contract suite does not ask of the linear layer."""

import pytest
import torch

from benchmarks.harness.memory import peak_bytes
from tests.contract.checks import assert_same, gradients, upstream
from tests.ops.linear.cases import CASES

pytestmark = pytest.mark.cpu_kernels

CASE = CASES[0]


def padded(out, live):
    grad_out = upstream(out)
    grad_out[:, live:] = 0
    return grad_out


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("width", "outputs"), [(300, 4), (4, 300), (40, 9001)], ids=["lora_a", "lora_b", "chunks"])
def test_padded_gradients_of_lopsided_layers(width, outputs, frozen, device):
    arguments = CASE.arguments(batch=2, length=700, width=width, outputs=outputs)
    arguments["weight"] = arguments["weight"].detach().mT.contiguous().mT.requires_grad_(not frozen)
    outs = CASE.function(**arguments), CASE.reference(**arguments)
    assert_same(*(gradients(out, arguments, padded(out, 200)) for out in outs))


def test_a_vocabularys_gradient_is_not_in_memory_twice(device):
    arguments = CASE.arguments(dtype=torch.float32, batch=1, length=512, width=64, outputs=30000)
    out = CASE.function(**arguments)
    grad_out = padded(out, 384)
    peak = peak_bytes(lambda: gradients(out, arguments, grad_out, retain_graph=True), device)
    assert peak < arguments["weight"].nbytes + grad_out.nbytes / 4


def test_a_frozen_weight_is_not_multiplied_by_zero_rows(device):
    """Any product with this weight would be NaN."""
    arguments = CASE.arguments(length=40, width=64, outputs=64)
    arguments["weight"] = torch.full_like(arguments["weight"], torch.nan)
    out = CASE.function(**arguments)
    grad = gradients(out, arguments, padded(out, 10))["input"]
    assert grad[:, :10].isnan().all() and not grad[:, 10:].any()

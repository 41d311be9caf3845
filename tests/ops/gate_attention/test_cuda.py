"""What is particular to attention's CUDA kernels."""

import pytest
import torch

import fusedops
from tests.contract.checks import DTYPES, assert_as_accurate_as_torch, assert_same, results
from tests.emulator import counted
from tests.ops.gate_attention.cases import CASES, reference

pytestmark = pytest.mark.cuda_kernels

(CASE,) = CASES


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("batch", [1, 7], ids=["keys_in_parts", "several_heads_to_a_block"])
def test_query_gradients_are_summed_over_tiles_of_keys(batch, dtype, device):
    sizes = {"batch": batch, "length": 35, "keys": 490 if batch == 1 else 100, "heads": 2, "head_width": 8}
    assert_as_accurate_as_torch(CASE, CASE.arguments(device, DTYPES[dtype], **sizes))


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("head_width", [136, 141])
def test_heads_wider_than_any_tile(head_width, dtype, device):
    sizes = {"batch": 1, "length": 20, "keys": 50, "heads": 1, "head_width": head_width}
    assert_as_accurate_as_torch(CASE, CASE.arguments(device, DTYPES[dtype], **sizes))


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("name", ["attn_mask", "nonbatched_bias"])
def test_a_row_hidden_by_the_lowest_number_attends_uniformly(name, dtype, device):
    """Scores are kept in bits, where that number would overflow to -inf."""
    arguments = CASE.arguments(device, DTYPES[dtype], length=20)
    arguments["attn_mask"].detach().zero_()
    arguments[name].detach()[0].fill_(torch.finfo(DTYPES[dtype]).min)
    got, expected = (function(**arguments) for function in (fusedops.fused_gate_attention, reference))
    torch.testing.assert_close(got, expected, atol=16 * torch.finfo(got.dtype).eps, rtol=0)


def test_a_bias_for_each_query_alone_changes_nothing(device):
    arguments = CASE.arguments(device, length=70, pair_bias=False)
    expected = results(fusedops.fused_gate_attention, arguments)
    shift = torch.randn(2, 2, 70, 1, dtype=torch.float64, device=device)
    assert_same(results(fusedops.fused_gate_attention, arguments | {"nonbatched_bias": shift}), expected)


@pytest.mark.parametrize(("bias_needs_gradient", "products"), [(False, 5), (True, 7)])
def test_the_products_that_the_backward_forms(bias_needs_gradient, products, device):
    if device.type == "cuda":
        pytest.skip("only the emulator counts")
    length, head_width = 128, 32
    arguments = CASE.arguments(
        device, torch.bfloat16, batch=1, length=length, heads=1, head_width=head_width, mask=None
    )
    arguments["nonbatched_bias"].requires_grad_(bias_needs_gradient)
    out = fusedops.fused_gate_attention(**arguments)
    with counted() as launches:
        out.sum().backward()
    mma_per_column = length * head_width // (16 * 16)  # of 8 columns
    diagonal = 2 * mma_per_column
    assert sum(launch["mma"] for launch in launches) == products * mma_per_column * length // 8 + diagonal


@pytest.mark.parametrize("head_width", [32, 64, 128])
@pytest.mark.parametrize(("dtype", "gpu"), [("float64", "sm_75"), ("float32", "sm_75"), ("bfloat16", "sm_86")])
def test_it_fits_the_gpus_with_the_least_shared_memory(head_width, dtype, gpu, device, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_EMULATED_GPU", gpu)
    assert_as_accurate_as_torch(CASE, CASE.arguments(device, DTYPES[dtype], length=20, width=40, head_width=head_width))


def test_a_half_type_names_the_gpu_that_it_needs(device, monkeypatch):
    if device.type == "cuda":
        pytest.skip("only the emulator can pose as another GPU")
    monkeypatch.setenv("FUSEDOPS_EMULATED_GPU", "sm_75")
    with pytest.raises(RuntimeError, match=r"gate_attention: bfloat16 and float16 need .* capability 8.0"):
        CASE.function(**CASE.arguments(device, torch.float16))

"""What the contract suite does not ask of the cross-entropy."""

import inspect

import pytest
import torch
import torch.nn.functional as F

from benchmarks.harness.memory import peak_bytes, saved_bytes
from fusedops.nn.functional import cross_entropy
from tests.contract.checks import assert_as_accurate_as_torch, assert_identical, assert_same, results
from tests.op_calls import RecordCalls
from tests.ops.cross_entropy.cases import CASES
from tests.ops.torch_samples import assert_samples_match

CASE = CASES[0]


def logits_of(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def assert_matches_torch(input, target, *, kernels=1, **options):
    arguments = {"input": input.detach().requires_grad_(), "target": target.to(input.device), **options}
    with RecordCalls() as record:
        got = results(cross_entropy, arguments)
    assert record.count("cross_entropy") == kernels
    assert_same(got, results(F.cross_entropy, arguments), equal_nan=True)


def test_signature_is_torchs():
    ours, theirs = (inspect.signature(function).parameters.values() for function in (cross_entropy, F.cross_entropy))
    assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in theirs]


def test_torchs_samples(device):
    for sample, reached in assert_samples_match("cross_entropy", cross_entropy, device):
        assert reached == (sample.args[0].dtype == torch.int64 and sample.input.stride(1) == 1)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_row_and_sequences(reduction, device):
    assert_matches_torch(logits_of(7, device=device), torch.tensor(3), reduction=reduction)
    shifted = logits_of(2, 6, 7, device=device)[:, :-1].transpose(1, 2)
    assert_matches_torch(shifted, torch.randint(7, (2, 5)), reduction=reduction, ignore_index=2)


def test_ignore_index_as_a_tensor():
    assert_matches_torch(logits_of(3, 4), torch.tensor([1, 0, 2]), ignore_index=torch.tensor(2))


@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_forms_with_no_kernel_are_torchs():
    target = torch.tensor([1, 0, 2])
    assert_matches_torch(logits_of(3, 4), torch.rand(3, 4).double(), kernels=0)
    assert_matches_torch(logits_of(3, 4), target.byte(), kernels=0)
    assert_matches_torch(logits_of(3, 4), target, size_average=False, kernels=0)
    assert_matches_torch(logits_of(3, 4), target, label_smoothing=torch.tensor(0.5), kernels=0)
    assert_matches_torch(logits_of(2, 4, 3), target.expand(2, 3), kernels=0)


@pytest.mark.parametrize(
    "weight", [torch.ones(4, requires_grad=True), torch.ones(5), torch.ones(4).double()], ids=["grad", "size", "dtype"]
)
def test_class_weights_that_torch_refuses(weight):
    with pytest.raises(RuntimeError, match=r"weight|Double"):
        cross_entropy(torch.randn(3, 4, requires_grad=True), torch.tensor([1, 0, 2]), weight)


@pytest.mark.parametrize("wrong", [-1, 4, 2**40])
def test_target_out_of_range(wrong):
    with pytest.raises(IndexError, match=rf"cross_entropy: Target {wrong} is out of bounds\. There are 4 classes"):
        cross_entropy(torch.randn(3, 4), torch.tensor([1, -100, wrong]))


def test_mean_of_ignored_rows_is_nan_with_a_zero_gradient(device):
    assert_matches_torch(logits_of(3, 4, device=device), torch.full((3,), -100), label_smoothing=0.1)


def test_an_ignored_row_is_not_read(device):
    input = logits_of(2, 4, device=device)
    input.detach()[1] = torch.nan
    got = results(cross_entropy, {"input": input, "target": torch.tensor([1, -100], device=device)})
    assert got["out"].isfinite()
    assert_identical(got["input"][1], torch.zeros_like(input[1]))


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_infinite_logits(label_smoothing, device):
    """Masked classes fill whole runs. The other rows have a masked target, nothing unmasked, and an overflow."""
    input = logits_of(4, 5000, device=device).detach()
    input[:2, :4500] = input[2] = -torch.inf
    input[3, 7] = torch.inf
    assert_matches_torch(input, torch.tensor([4999, 0, 0, 0]), reduction="none", label_smoothing=label_smoothing)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("sizes", [{"length": 1, "width": 2**19}, {"length": 2**16, "width": 4}], ids=["wide", "tall"])
def test_error_does_not_grow_with_the_size(sizes, device):
    assert_as_accurate_as_torch(CASE, CASE.arguments(device, torch.float32, label_smoothing=0.125, **sizes))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_logits_are_not_copied(autocast, device):
    input = torch.randn(8, 2048, dtype=torch.bfloat16, device=device)[:, :2000].requires_grad_()
    target = torch.arange(8, device=device)
    forward = torch.autocast(device.type, torch.bfloat16, enabled=autocast)(lambda: cross_entropy(input, target))
    assert saved_bytes(forward, [input, target]) == 8 * 2 * 4
    assert peak_bytes(forward, device) < input.nbytes / 8

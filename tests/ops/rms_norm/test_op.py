"""What the contract suite does not ask of the RMS norm."""

import inspect

import pytest
import torch
import torch.nn.functional as F

from fusedops.nn.functional import rms_norm
from tests.contract.case import convert
from tests.contract.checks import MEDIUM, assert_as_accurate_as_torch, assert_identical, results
from tests.op_calls import RecordCalls
from tests.ops.rms_norm.cases import CASES
from tests.ops.torch_samples import assert_errors_match, assert_samples_match

(CASE,) = CASES
pytestmark = pytest.mark.filterwarnings("ignore:Mismatch dtype between input and")


def test_signature_is_torchs():
    ours, theirs = (inspect.signature(function).parameters.values() for function in (rms_norm, F.rms_norm))
    assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in theirs]


def test_torchs_samples(device):
    assert all(reached for _, reached in assert_samples_match("rms_norm", rms_norm, device))


def test_torchs_errors():
    assert_errors_match("rms_norm", rms_norm)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_default_eps_is_that_of_float32(dtype):
    small = torch.full((2, 8), 2**-12, dtype=dtype)
    torch.testing.assert_close(rms_norm(small, [8]), F.rms_norm(small, [8]))


@pytest.mark.parametrize(
    ("input_dtype", "weight_dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float16)], ids=str
)
def test_weight_of_another_precision(input_dtype, weight_dtype, device):
    arguments = CASE.arguments(device, input_dtype, **MEDIUM)
    arguments |= convert({"weight": arguments["weight"]}, dtype=weight_dtype)
    with RecordCalls() as record:
        got = results(rms_norm, arguments)
    assert record.count("rms_norm") == 1
    torch.testing.assert_close(got, results(F.rms_norm, arguments))


@pytest.mark.parametrize(
    ("input_dtype", "weight_dtype"),
    [(torch.float32, torch.float64), (torch.float32, torch.int64), (torch.complex64, torch.complex64)],
    ids=str,
)
def test_dtypes_with_no_kernel_are_torchs(input_dtype, weight_dtype):
    input, weight = torch.randn(3, 8, dtype=input_dtype), torch.arange(8).to(weight_dtype)
    assert_identical(rms_norm(input, [8], weight), F.rms_norm(input, [8], weight))


def test_eps_as_a_tensor_is_torchs():
    input, eps = torch.randn(3, 8), torch.tensor(0.5)
    assert_identical(rms_norm(input, [8], eps=eps), F.rms_norm(input, [8], eps=eps))


def test_nested_tensors_are_torchs():
    nested = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged)
    assert_identical(rms_norm(nested, [8]).values(), F.rms_norm(nested, [8]).values())


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("sizes", [{"length": 1, "width": 2**19}, {"length": 2**16, "width": 4}], ids=["wide", "tall"])
def test_error_does_not_grow_with_the_size(sizes, device):
    assert_as_accurate_as_torch(CASE, CASE.arguments(device, torch.float32, **sizes))


def test_only_the_inputs_are_kept(device):
    arguments = CASE.arguments(device, torch.bfloat16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        rms_norm(**arguments)
    assert saved == [arguments["input"].data_ptr(), arguments["weight"].data_ptr()]

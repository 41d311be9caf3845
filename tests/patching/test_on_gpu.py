"""Patched modules beside torch's own GPU kernels."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_leaves

import fusedops
from fusedops.policy import limits
from tests.contract.checks import assert_identical
from tests.nn.checks import assert_matches, patched_copy, randomized, results
from tests.op_calls import RecordCalls
from tests.patching import folding

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability() < (8, 0),
    reason="needs an NVIDIA GPU of compute capability 8.0",
)

WIDTH = 24


def flat(parts):
    return torch.cat([x.double().flatten() for x in tree_leaves(parts)])


@pytest.mark.parametrize("cudnn", [True, False], ids=["cudnn", "native"])
@pytest.mark.parametrize("lower", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("lowered_input", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", ["GRU", "LSTM", "RNN"])
def test_a_recurrence_under_autocast_has_torchs_dtypes_and_accuracy(
    name, cudnn, lower, lowered_input, packed, monkeypatch
):
    monkeypatch.setattr(torch.backends, "__allow_nonbracketed_mutation_flag", True)  # torch's test modules clear it
    monkeypatch.setattr(torch.backends.cudnn, "enabled", cudnn)
    stock = getattr(nn, name)(WIDTH, WIDTH, 2, bidirectional=True, device="cuda")
    x = torch.randn(9, 4, WIDTH, device="cuda").bfloat16()

    def run(module, dtype):
        data = x.to(dtype)
        data = pack_sequence([data[: 9 - 2 * index, index] for index in range(4)]) if packed else data
        module.forward = torch.autocast("cuda", lower)(module.forward)
        out, _, gradients = results(module, data)
        del module.forward
        return out, [gradient.clone() for gradient in gradients]

    dtype = lower if lowered_input else torch.float32
    with RecordCalls() as record:
        got = run(patched_copy(stock).cuda(), dtype)
    assert record.count(f"{name.lower()}_layer") == 2
    unfused, exact = run(stock, dtype), run(stock.double(), torch.float64)
    assert [x.dtype for x in tree_leaves(got)] == [x.dtype for x in tree_leaves(unfused)]
    for ours, theirs, value in zip(got, unfused, exact, strict=True):
        assert (flat(ours) - flat(value)).norm() <= 2 * (flat(theirs) - flat(value)).norm()


@pytest.mark.filterwarnings("ignore:fusedops.* runs unfused")
def test_a_wide_gru_runs_on_cudnn():
    stock = nn.GRU(WIDTH, limits.WIDEST_PATCHED_RECURRENCE + 1, dtype=torch.float64)
    patched, stock = patched_copy(stock).cuda(), stock.cuda()
    x = torch.randn(9, 4, WIDTH, device="cuda", dtype=torch.float64)
    assert "cuDNN" in fusedops.patch(patched).skipped[""]
    assert_identical(patched(x), stock(x))


def test_patched_attention_fuses_but_in_float32_training():
    stock = randomized(folding.Attention(WIDTH, WIDTH, WIDTH, 8, 3)).cuda()
    x = torch.randn(2, 9, WIDTH, device="cuda", dtype=torch.float64)
    assert_matches(patched_copy(stock), stock, x, x, calls={"gate_attention": 1})
    stock, x = stock.float(), x.float()
    with pytest.warns(UserWarning, match="training in float32"):
        assert_matches(patched_copy(stock), stock, x, x, calls={"gate_attention": 0})
    with RecordCalls() as record:
        assert patched_copy(stock)(x.bfloat16(), x.bfloat16()).dtype == torch.bfloat16
    assert record.count("gate_attention") == 1

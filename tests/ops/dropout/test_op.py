import inspect

import pytest
import torch

from benchmarks.harness.memory import saved_bytes
from fusedops.nn.functional import dropout
from tests.contract.checks import assert_identical, threads
from tests.op_calls import RecordCalls
from tests.ops.torch_samples import op_info


def test_the_signature_is_torchs():
    ours, theirs = (inspect.signature(each).parameters.values() for each in (dropout, torch.nn.functional.dropout))
    assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in theirs]


def test_torchs_samples():
    """The masks differ, so each element must be either zero or what torch makes of a kept one."""
    for sample in op_info("dropout").sample_inputs("cpu", torch.float64, requires_grad=True):
        x, p, training = sample.input, sample.kwargs.get("p", 0.5), sample.kwargs.get("training", True)
        out = dropout(x, **sample.kwargs)
        factors = (out != 0).double() / (1 - p) if training and 0 < p < 1 else torch.full_like(x, not training or p < 1)
        torch.testing.assert_close((out, *torch.autograd.grad(out.sum(), x)), (x * factors, factors))


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_elements_are_dropped_at_the_rate_and_independently(p):
    count = 2**20
    dropped = (dropout(torch.ones(count), p) == 0).double()
    assert abs(dropped.mean() - p) < 4 * (p * (1 - p) / count) ** 0.5
    for lag in (1, 2, 8, 256, 1024):
        assert torch.corrcoef(torch.stack([dropped, dropped.roll(lag)]))[0, 1].abs() < 4 / count**0.5


def test_the_mask_does_not_depend_on_the_threads():
    def run(count):
        torch.manual_seed(1)
        with threads(count):
            return dropout(torch.ones(100_001))

    assert_identical(run(7), run(1))


def test_only_a_seed_is_kept():
    x = torch.randn(64, 64, requires_grad=True)
    assert saved_bytes(lambda: dropout(x), [x]) == 8


@pytest.mark.parametrize("compiled", [False, True])
def test_the_result_has_torchs_layout(compiled):
    function = torch.compile(dropout, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else dropout
    x = torch.rand(2, 3, 4, 5) + 1
    for view in (
        x.contiguous(memory_format=torch.channels_last),
        x.permute(2, 0, 3, 1),
        x[..., ::2],
        x[:1].expand_as(x),
    ):
        out = function(view)
        assert out.stride() == torch.nn.functional.dropout(view).stride()
        assert_identical(out, 2 * view * (out != 0))


def test_in_place():
    leaf = torch.ones(100, requires_grad=True)
    x = leaf * 1
    assert dropout(x, inplace=True) is x and set(x.tolist()) == {0, 2}
    assert_identical(torch.autograd.grad(x.sum(), leaf)[0], x.detach())
    with pytest.raises(RuntimeError, match="leaf"):
        dropout(leaf, inplace=True)


def test_forms_without_a_kernel_are_torchs():
    x = torch.ones(4)
    with RecordCalls() as record:
        assert dropout(x, training=False) is x and dropout(x, 0.0) is x and not dropout(x, 1.0).any()
        assert dropout(torch.nested.as_nested_tensor([x, x[:2]], layout=torch.jagged)).is_nested
        assert dropout(x.to("meta")).is_meta
    assert not record.calls


def test_vmap_obeys_its_randomness():
    x = torch.ones(2, 100)
    assert torch.equal(*torch.vmap(dropout, randomness="same")(x))
    assert not torch.equal(*torch.vmap(dropout, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(dropout)(x)

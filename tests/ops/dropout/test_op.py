import inspect
import itertools

import pytest
import torch

from benchmarks.harness.memory import saved_bytes
from fusedops.nn.functional import dropout
from tests.contract.checks import DTYPES, assert_identical, threads, upstream, with_seeds
from tests.op_calls import RecordCalls
from tests.ops.torch_samples import op_info


def test_the_signature_is_torchs():
    ours, theirs = (inspect.signature(each).parameters.values() for each in (dropout, torch.nn.functional.dropout))
    assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in theirs]


def assert_as_in_torch(x, **options):
    """To the last bit, with the gradient, the layout and the generator's next state."""

    def run(function):
        torch.manual_seed(1)
        leaf = x.detach().requires_grad_()
        out = function(leaf.clone() if options.get("inplace") else leaf, **options)
        strides = [stride for size, stride in zip(out.shape, out.stride(), strict=True) if size > 1]
        return out, torch.autograd.grad(out, leaf, upstream(out)), strides, torch.get_rng_state()

    assert_identical(run(dropout), run(torch.nn.functional.dropout))


def test_torchs_samples():
    for sample in op_info("dropout").sample_inputs("cpu", torch.float64):
        assert_as_in_torch(sample.input, **sample.kwargs)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_strides(dtype, inplace):
    x = torch.randn(3, 4, 5, 6, dtype=DTYPES[dtype])
    views = [x, x[..., ::2], x[1:, :1, 2:], x[:1].expand_as(x), x[:, :, :1].expand_as(x), x[0].unfold(1, 3, 1), x[:0]]
    views += [x.as_strided((3, 4, 1, 6), (48, 12, 0, 2)), x.as_strided((3, 4, 5, 6), (2, 3, 5, 7))]
    for view in views:
        for order in itertools.permutations(range(4)):
            assert_as_in_torch(view.permute(order), p=0.1, inplace=inplace)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
@with_seeds()
def test_a_seed_drops_elements_at_the_rate_and_independently(p):
    count = 2**20
    dropped = (dropout(torch.ones(count), p) == 0).double()
    assert abs(dropped.mean() - p) < 4 * (p * (1 - p) / count) ** 0.5
    for lag in (1, 2, 8, 256, 1024):
        assert torch.corrcoef(torch.stack([dropped, dropped.roll(lag)]))[0, 1].abs() < 4 / count**0.5


@with_seeds()
def test_a_seeds_mask_does_not_depend_on_the_threads():
    def run(count):
        torch.manual_seed(1)
        with threads(count):
            return dropout(torch.ones(100_001))

    assert_identical(run(7), run(1))


def test_only_a_bit_of_each_element_is_kept():
    x = torch.randn(64, 64, requires_grad=True)
    assert saved_bytes(lambda: dropout(x), [x]) == 64 * 64 / 8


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

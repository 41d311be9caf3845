"""torch's recurrent layers, which keep their class and have their call of torch answered."""

import contextlib
import copy
import dataclasses
import itertools
import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fusedops
from fusedops.ops.packed.weight import FrozenWeight
from fusedops.patching.scope import Scope
from fusedops.policy import cpu
from tests.contract.checks import assert_identical, assert_same
from tests.nn.checks import assert_matches, never_unfused, patched_copy
from tests.nn.test_recurrent import each_class, each_kind, floats, pair, results, sample
from tests.op_calls import RecordCalls

pytestmark = [never_unfused, pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")]


@pytest.mark.parametrize("form", ["dense", "unbatched", "packed", "packed_sorted"])
@each_kind
def test_gives_torchs_results_masks_and_strides(kind, form):
    for bias, batch_first, bidirectional in itertools.product([False, True], repeat=3):
        _, stock = pair(
            kind, num_layers=2, dropout=0.3, bias=bias, batch_first=batch_first, bidirectional=bidirectional
        )
        inputs = sample(stock, form, with_hx=bias)
        with RecordCalls() as record:
            got = results(patched_copy(stock), inputs)
        state, expected = torch.get_rng_state(), results(stock, inputs)
        assert record.count(f"{type(stock).__name__.lower()}_layer") == 2
        assert_same(got, expected)
        assert torch.equal(state, torch.get_rng_state())
        assert [x.stride() for x in floats(got[:2])] == [x.stride() for x in floats(expected[:2])]


@each_kind
def test_the_input_states_and_results_may_be_changed_in_place(kind):
    def gradients(layer):
        x, hx = (torch.utils._pytree.tree_map(torch.clone, each) for each in inputs)
        out, last = layer(x, hx)
        loss = sum(each.mul_(2).sin().sum() for each in tree_leaves((x, out, last)))
        return torch.autograd.grad(loss, [*floats(inputs), *layer.parameters()])

    _, stock = pair(kind, batch_first=True)
    inputs = sample(stock)
    assert_same(gradients(patched_copy(stock)), gradients(stock))


@each_kind
def test_patch_fuses_and_unpatch_restores(kind):
    _, stock = pair(kind, num_layers=2)
    name, inputs = type(stock).__name__, sample(stock, "packed")
    patched = copy.deepcopy(stock)
    assert fusedops.patch(patched).fused == {"": name} and type(patched) is type(stock)
    patched = pickle.loads(pickle.dumps(patched))
    assert_matches(patched, stock, *inputs, calls={f"{name.lower()}_layer": 2})
    fusedops.unpatch(patched)
    assert vars(patched).keys() == vars(stock).keys()


@each_class
def test_a_subclass_is_fused_too(name):
    own = type("Own", (getattr(nn, name),), {})(5, 18, dtype=torch.float64)
    assert_matches(patched_copy(own), own, *sample(own), calls={f"{name.lower()}_layer": 1})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.quantize_per_tensor")
def test_quantize_dynamic_finds_a_patched_layer():
    stock, x = nn.Sequential(nn.GRU(5, 6)), torch.randn(4, 3, 5)
    assert_identical(*(torch.ao.quantization.quantize_dynamic(model)(x) for model in (patched_copy(stock), stock)))


def test_a_patched_lstm_leaves_dense_bfloat16_to_a_cpus_own_instructions(monkeypatch):
    features = dataclasses.replace(cpu.features(), multiplies_bfloat16=True)
    monkeypatch.setattr(cpu, "features", lambda: features)
    ours, stock = pair("lstm", dtype=torch.bfloat16)
    patched = patched_copy(stock)
    for layer, form in ((patched, "packed"), (ours, "dense"), (copy.deepcopy(patched).float(), "dense")):
        with RecordCalls() as record:
            layer(*sample(layer, form))
        assert record.count("lstm_layer") == 1
    inputs = sample(stock)
    with pytest.warns(UserWarning, match="oneDNN is likely to be faster"):
        assert_identical(patched(*inputs), stock(*inputs))


@pytest.mark.small_calls
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("cls", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_few_steps_are_left_to_torch(cls, batch_first):
    stock = cls(8, 8, batch_first=batch_first)
    layer = patched_copy(stock)
    for steps, is_fused in ((1, False), (20, True)):
        x = torch.randn(steps, 20, 8).transpose(0, int(batch_first))
        # Inside a module that watches its calls, the choice is made at the call of torch.
        for context in (contextlib.nullcontext(), Scope(layer, is_on_cpu=True)):
            with torch.no_grad(), RecordCalls() as record, context:
                got = layer(x)
            torch.testing.assert_close(got, stock(x))
            assert record.count(f"{cls.__name__.lower()}_layer") == is_fused
            assert bool(fusedops.patch(layer).fused) == is_fused


@pytest.mark.small_calls
@pytest.mark.parametrize("steps", [1, 2, 4, 5])
@pytest.mark.parametrize("cls", [nn.RNN, nn.GRU, nn.LSTM])
def test_gradients_on_both_sides_of_the_fewest_steps(cls, steps):
    stock = cls(8, 8).double()
    layer, x = patched_copy(stock), torch.randn(steps, 3, 8, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(stock(x)[0].square().sum(), [x, *stock.parameters()])
    for context in (contextlib.nullcontext(), Scope(layer, is_on_cpu=True)):
        with context:
            out = layer(x)[0]
        got = torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])
        torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.small_calls
def test_one_step_still_runs_on_the_kernels_where_torch_is_no_help():
    stock, x = nn.GRU(16, 16), torch.randn(3, 1, 2, 16)
    layer, expected = patched_copy(stock), torch.stack([stock(each)[0] for each in x])
    with torch.no_grad():
        torch.testing.assert_close(torch.vmap(lambda each: layer(each)[0])(x), expected)
        fusedops.freeze(layer.eval())
        with mock.patch.object(FrozenWeight, "_unpack", side_effect=AssertionError("a weight was unpacked")):
            torch.testing.assert_close(layer(x[0])[0], expected[0])


@pytest.mark.small_calls
def test_subclasses_with_their_own_idea_of_a_layer():
    class Pooled(nn.GRU):
        def __init__(self):
            super().__init__(8, 8)
            self.mode = "sum"

    class Bare(nn.LSTM):
        def __init__(self):
            nn.Module.__init__(self)

        def forward(self, x):
            return x, None

    x = torch.randn(2, 3, 8)
    for stock in (Pooled(), Bare()):
        expected = stock(x)
        fusedops.patch(stock)
        torch.testing.assert_close(stock(x), expected)

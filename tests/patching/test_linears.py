"""A model's linear layers, on a CPU where our products are faster than torch's."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops.nn import _device_rules
from tests.nn.checks import patched_copy, results
from tests.op_calls import RecordCalls
from tests.patching.test_calls import count, decorated, module_with

ROWS, WIDTH = 40, 512


def projecting(forward=lambda m, x: m.proj(x), **options):
    return module_with(forward, proj=nn.Linear(WIDTH, WIDTH, **options))


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.proj(x).tanh()


def activations():
    return torch.randn(2, ROWS // 2, WIDTH, requires_grad=True)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=2e-5)


def assert_runs_ours(stock, *inputs, calls=1, **options):
    with RecordCalls() as record:
        got = results(patched_copy(stock), *inputs, **options)
    assert record.count("linear") == calls
    assert_close(got, results(stock, *inputs, **options))


def with_a_closure(self, x):
    return self.proj(x) * (lambda: self.proj.weight[0])()


def on_another_module(self, x):
    self = self.proj
    return self.forward(x)


SPELLINGS = {
    "layer": lambda m, x: m.proj(x),
    "beside its weight": lambda m, x: m.proj(x.to(m.proj.weight.dtype)),
    "transposed input": lambda m, x: m.proj(x.transpose(0, 1)),
    "decorated twice": decorated(decorated(lambda m, x: m.proj(x))),
    "with a closure": with_a_closure,
    "function": lambda m, x: F.linear(x, m.proj.weight, bias=m.proj.bias),
    "then in place": lambda m, x: m.proj(x).relu_(),
}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("forward", SPELLINGS.values(), ids=SPELLINGS)
def test_a_call_is_found(forward, bias):
    assert_runs_ours(projecting(forward, bias=bias), activations())


def test_a_layer_of_another_object_is_left_alone():
    def forward(self, x):
        return (self.inner if x.dim() else self).proj(x)

    stock = module_with(forward, proj=nn.Linear(WIDTH, WIDTH), inner=nn.ModuleDict({"proj": nn.Linear(WIDTH, WIDTH)}))
    assert_runs_ours(stock, activations(), calls=0)
    assert_runs_ours(projecting(on_another_module), activations(), calls=0)


def test_transformers_transposed_layer():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    assert_runs_ours(module_with(lambda m, x: m.proj(x), proj=conv1d(WIDTH + 8, WIDTH)), activations())


def test_multihead_attention():
    x = activations()
    assert_runs_ours(nn.MultiheadAttention(WIDTH, 4), x, x, x, need_weights=False, calls=2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_stays_patched(duplicate):
    assert count("linear", duplicate(patched_copy(Projection())), activations()) == 1


def test_the_layer_keeps_its_class():
    patched = patched_copy(Projection())
    assert type(patched.proj) is nn.Linear and fusedops.patch(patched).calls == {"": "linear"}


def test_unpatch_restores_the_parent():
    patched = patched_copy(Projection())
    fusedops.unpatch(patched)
    assert type(patched) is Projection


def doubling_hook(module):
    module.proj.register_forward_hook(lambda layer, inputs, out: 2 * out)


CHANGES = {
    "hook": doubling_hook,
    "forward": lambda module: setattr(module.proj, "forward", torch.sin),
    "another layer": lambda module: setattr(module, "proj", nn.LayerNorm(WIDTH)),
    "a function": lambda module: (delattr(module, "proj"), setattr(module, "proj", torch.sin)),
    "weight norm": lambda module: nn.utils.parametrizations.weight_norm(module.proj),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_layer_that_is_changed_later_is_called(change):
    stock, x = Projection(), activations()
    patched = patched_copy(stock)
    change(stock), change(patched)
    assert count("linear", patched, x) == 0
    assert_close(results(patched, x), results(stock, x))


def test_a_wrong_input_gets_torchs_error():
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        patched_copy(Projection())(torch.randn(ROWS, WIDTH + 1))


def test_small_calls_stay_torchs():
    assert count("linear", patched_copy(Projection()), torch.randn(1, WIDTH)) == 0


def test_autocast_stays_torchs():
    with torch.autocast("cpu"):
        assert count("linear", patched_copy(Projection()), activations()) == 0


def test_other_cpus_keep_torchs(monkeypatch):
    monkeypatch.setattr(_device_rules, "blas_is_slow", lambda: False)
    patched = patched_copy(Projection())
    assert count("linear", patched, activations()) == 0 and not fusedops.patch(patched).calls


@pytest.mark.parametrize(
    ("rows", "outputs", "records", "calls"),
    [(40, 512, False, 1), (300, 512, False, 0), (40, 512, True, 0), (300, 2**14, True, 1)],
)
def test_beside_avx2_only_few_rows_and_wide_heads_are_taken(monkeypatch, rows, outputs, records, calls):
    monkeypatch.setattr(_device_rules, "blas_wastes_lanes", lambda: False)
    patched = patched_copy(module_with(lambda m, x: m.proj(x), proj=nn.Linear(WIDTH, outputs)))
    with torch.set_grad_enabled(records):
        assert count("linear", patched, torch.randn(rows, WIDTH)) == calls


def test_a_frozen_layer_does_not_keep_its_input():
    stock, x, saved = projecting(), activations(), []
    stock.proj.weight.requires_grad_(False)
    assert_runs_ours(stock, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
        patched_copy(stock)(x)
    assert saved == [(WIDTH, WIDTH)]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_gradient_penalty(frozen):
    def penalty_gradients(model):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x] if frozen else [x, *model.parameters()])

    stock, x = Projection().requires_grad_(not frozen), activations()
    assert_close(penalty_gradients(patched_copy(stock)), penalty_gradients(stock))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_the_layer_or_its_parent(reentrant):
    run = functools.partial(checkpoint, use_reentrant=reentrant)
    stock = module_with(lambda m, x: run(m.parent, run(m.proj, m.proj(x))), proj=Projection().proj, parent=Projection())
    x = activations()
    assert_close(results(patched_copy(stock), x), results(stock, x))

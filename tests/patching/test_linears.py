"""A model's linear layers, and its other products in half types."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedops
from fusedops.policy import cpu
from tests.nn.checks import patched_copy, results
from tests.op_calls import SEES_INNER_CALLS, RecordCalls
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
    "through another name": on_another_module,
    "function": lambda m, x: F.linear(x, m.proj.weight, bias=m.proj.bias),
    "then in place": lambda m, x: m.proj(x).relu_(),
}


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("forward", SPELLINGS.values(), ids=SPELLINGS)
def test_a_call_is_found(forward, bias):
    assert_runs_ours(projecting(forward, bias=bias), activations())


def test_transformers_transposed_layer():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    assert_runs_ours(module_with(lambda m, x: m.proj(x), proj=conv1d(WIDTH + 8, WIDTH)), activations())


def test_multihead_attention():
    x = activations()
    assert_runs_ours(nn.MultiheadAttention(WIDTH, 4), x, x, x, need_weights=False, calls=2 if SEES_INNER_CALLS else 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_stays_patched(duplicate):
    assert count("linear", duplicate(patched_copy(Projection())), activations()) == 1


def doubling_hook(module):
    module.proj.register_forward_hook(lambda layer, inputs, out: 2 * out)


CHANGES = {
    "hook": doubling_hook,
    "forward": lambda module: setattr(module.proj, "forward", torch.sin),
    "another layer": lambda module: setattr(module, "proj", nn.LayerNorm(WIDTH)),
    "a function": lambda module: (delattr(module, "proj"), setattr(module, "proj", torch.sin)),
    "weight norm": lambda module: nn.utils.parametrizations.weight_norm(module.proj),
}


def test_a_wrong_input_gets_torchs_error():
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot be multiplied"):
        patched_copy(Projection())(torch.randn(ROWS, WIDTH + 1))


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


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_layer_that_is_changed_later_is_called(change):
    stock, x = Projection(), activations()
    patched = patched_copy(stock)
    change(stock), change(patched)
    assert_close(results(patched, x), results(stock, x))


def test_the_report_lists_the_calls_that_ran():
    patched = patched_copy(Projection())
    assert not fusedops.patch(patched).calls
    patched(activations())
    assert fusedops.patch(patched).calls == {"proj": "linear"}


CPUS = {
    "Zen 3": cpu.Features("avx2", True, False, False, False),
    "Zen 4": cpu.Features("avx512", True, True, False, False),
    "Skylake": cpu.Features("avx512", False, False, False, False),
    "Sapphire Rapids": cpu.Features("avx512", False, True, True, True),
}


@pytest.mark.small_calls
@pytest.mark.parametrize(
    ("dtype", "rows", "trains", "ours_on"),
    [
        (torch.float32, 1, True, []),
        (torch.float32, 40, True, ["Zen 4"]),
        (torch.float32, 200, True, list(CPUS)),  # for the rows without a gradient
        (torch.float32, 40, False, ["Zen 3", "Zen 4"]),
        (torch.float32, 300, False, ["Zen 4"]),
        (torch.bfloat16, 300, False, ["Zen 3", "Skylake"]),
        (torch.float16, 300, False, ["Zen 3", "Zen 4", "Skylake"]),
    ],
    ids=str,
)
def test_a_product_is_ours_where_it_gains(monkeypatch, dtype, rows, trains, ours_on):
    patched, x = patched_copy(Projection().to(dtype)), torch.randn(rows, WIDTH, dtype=dtype)
    for name, features in CPUS.items():
        monkeypatch.setattr(cpu, "features", lambda features=features: features)
        with torch.set_grad_enabled(trains):
            assert count("linear", patched, x) == (name in ours_on)


PRODUCTS = {
    "linear": lambda m, x: m.proj(x),
    "addmm": lambda m, x: torch.addmm(m.proj.bias, x[0], m.proj.weight),
    "matmul": lambda m, x: torch.matmul(x, m.proj.weight),
    "operator": lambda m, x: x @ x.mT,
    "bmm": lambda m, x: torch.bmm(x.mT, x),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("forward", PRODUCTS.values(), ids=PRODUCTS)
def test_every_product_in_a_half_type_is_ours_and_as_accurate(forward, dtype, autocast):
    def run(model, given):
        x = values.to(given, copy=True).requires_grad_()
        with torch.autocast("cpu", dtype, enabled=autocast and given != torch.float64):
            outputs, inputs, _ = results(model.to(given), x)
        return outputs[0], inputs[0]

    stock, values = projecting(forward).to(dtype), activations().detach().to(dtype)
    given = torch.float32 if autocast else dtype
    with RecordCalls() as record:
        got = run(patched_copy(stock), given)
    assert record.count("linear") + record.count("matmul") >= 1
    for ours, theirs, exact in zip(got, run(stock, given), run(stock, torch.float64), strict=True):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm()

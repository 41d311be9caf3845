"""Whatever is done to a frozen weight gives what a dense one would, or raises."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

import fusedops
from fusedops.ops.packed.weight import FrozenWeight
from tests.torchscript import needs_torchscript

MODES = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
X = torch.linspace(-1, 1, 3 * 48).view(3, 48).sin()


@pytest.fixture(params=[lambda: nn.Linear(48, 48), lambda: Conv1D(48, 48)], ids=["Linear", "Conv1D"])
def layers(request):
    stock = request.param()
    frozen = copy.deepcopy(stock)
    assert fusedops.freeze(frozen).frozen == {"": "float32"}
    return frozen, stock


def assert_same(frozen, stock):
    assert torch.equal(frozen.weight, stock.weight)
    with torch.no_grad():
        torch.testing.assert_close(
            frozen(X.to(stock.weight.dtype)), stock(X.to(stock.weight.dtype)), atol=0.02, rtol=0.02
        )
        if stock.weight.dtype == torch.float32:
            torch.testing.assert_close(frozen(X), stock(X), atol=1e-3, rtol=1e-4)


def with_data(data):
    plain = torch.empty(0)
    plain.data = data
    return plain + 0


READS = {
    "sum": lambda w: w.sum(0),
    "arithmetic": lambda w: 2 * w + w.t(),
    "index": lambda w: w[[3, 1], 2::5],
    "item": lambda w: w[47, 3].item(),
    "reshape": lambda w: w.t().reshape(-1)[5:60],
    "bits": lambda w: w[1:].view(torch.int16),
    "cat": lambda w: torch.cat([w, w[:2]]),
    "double": lambda w: w.double(),
    "list": lambda w: w[2:4].tolist(),
    "numpy": lambda w: w.detach().numpy().tolist(),
    "new tensor": lambda w: torch.empty(48, 48).copy_(w),
    "format": lambda w: float(f"{w[1, 2]:.3f}"),
    "another's data": lambda w: with_data(w.data),
    "nested": lambda w: F.linear(torch.nested.nested_tensor([X, X[1:]]), w)[1],
    "matmul": lambda w: X @ w + X @ w.T,
    "on the left": lambda w: w @ X.T,
    "vector": lambda w: X[0] @ w.T,
    "einsum": lambda w: torch.einsum("bi,oi->bo", X, w),
    "scaled": lambda w: torch.addmm(X[0], X, w.T, beta=2, alpha=3),
    "matrix bias": lambda w: torch.addmm(X, X, w.T),
    "panels": lambda w: [F.linear(X, part) for part in (*w.chunk(3), w[16:35], w[5:], w[::2], w[:0], w[3])],
    "transposed panels": lambda w: [X @ part for part in (*w.chunk(3, 1), w[:, 16:35], w[:, 5:])],
    "some inputs": lambda w: F.linear(X[:, 16:], w[:, 16:]),
    "itself": lambda w: F.linear(w, w, w[0]),
    "embedding": lambda w: F.embedding(torch.tensor([[47, 0]], dtype=torch.int32), w, padding_idx=0),
    "vmap": lambda w: torch.vmap(lambda x: F.linear(x, w))(X),
    "our operator": lambda w: fusedops.nn.functional.rms_norm(w, (48,)),
}


@MODES
@pytest.mark.parametrize("name", READS)
def test_a_read(name, mode, layers):
    with mode():
        got, expected = (READS[name](layer.weight) for layer in layers)
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


WRITES = {
    "in place": lambda w: w.mul_(2),
    "data": lambda w: w.data.add_(1),
    "augmented": lambda w: setattr(w, "data", w.data.sub_(1)),
    "apply": lambda w: w.data.apply_(abs),
    "element": lambda w: w.__setitem__((3, 4), 5.0),
    "mask": lambda w: w.__setitem__(w > 0, 0.0),
    "view of a view": lambda w: w.detach().t()[2:9].diagonal().zero_(),
    "flat": lambda w: w.reshape(-1)[7:90].fill_(1),
    "no-op casts": lambda w: w.float().to("cpu").contiguous().type_as(X).neg_(),
    "chunk": lambda w: w.chunk(3)[1].copy_(w[:16]),
    "out": lambda w: torch.add(w, 1, out=w.data),
    "foreach": lambda w: torch._foreach_mul_([w[0], w[1], X.clone()], 3),
    "init": lambda w: nn.init.normal_(w, generator=torch.Generator().manual_seed(0)),
    "renorm": lambda w: F.embedding(torch.tensor([1]), w, max_norm=0.01),
    "product": lambda w: w.addmm_(X.T, X),
}


@MODES
@pytest.mark.parametrize("name", WRITES)
def test_a_write_takes_effect(name, mode, layers):
    before, views = layers[1].weight.clone(), [layer.weight.detach().t() for layer in layers]
    with mode():
        for layer in layers:
            WRITES[name](layer.weight)
    assert type(layers[0].weight) is FrozenWeight and not torch.equal(before, layers[0].weight)
    assert_same(*layers)
    assert torch.equal(*views)


REFUSED = {
    "transpose": lambda w: w.t_(),
    "resize": lambda w: w.data.resize_(3),
    "set": lambda w: w.set_(X),
    "as storage": lambda w: torch.empty(0).set_(w),
    "as data": lambda w: with_data(w),
    "a view as data": lambda w: with_data(w.detach().t()),
    "pointer": lambda w: w.data_ptr(),
    "dlpack": lambda w: torch.from_dlpack(w.detach()),
    "numpy": lambda w: w.detach().numpy().fill(0),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_take_effect_raises(name, layers):
    with torch.no_grad(), pytest.raises((RuntimeError, ValueError), match=r"frozen|read-only"):
        REFUSED[name](layers[0].weight)
    assert_same(*layers)


def test_no_dense_tensor_can_view_its_storage(layers):
    weight = layers[0].weight.detach()
    for source in (weight, weight.untyped_storage()):
        with pytest.raises(RuntimeError):
            torch.empty(0).set_(source, 0, (48, 48)).sum()
    with pytest.raises(RuntimeError):
        weight.untyped_storage().share_memory_()


def test_its_data_is_copied_when_it_is_assigned(layers):
    got, expected = (with_data(layer.weight.data.mul_(2)) for layer in layers)
    assert type(got) is torch.Tensor and torch.equal(got, expected)


def test_a_collective_is_refused(layers):
    group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1)
    with pytest.raises(RuntimeError, match="cannot send or receive a frozen weight"):
        group.broadcast([layers[0].weight.detach()])


def test_accelerate_can_replace_it(layers):
    accelerate = pytest.importorskip("accelerate")
    for layer in layers:
        accelerate.utils.set_module_tensor_to_device(layer, "weight", "cpu", value=X.T @ X)
    assert_same(*layers)


@pytest.mark.parametrize("change", [fusedops.freeze, fusedops.unpatch])
def test_a_gradient_is_not_lost_in_an_earlier_graph(change):
    layer = nn.Linear(48, 48)
    if change is fusedops.unpatch:
        fusedops.freeze(layer)
    out = layer(X)
    change(layer)
    with pytest.raises(RuntimeError, match="between the forward and the backward"):
        out.sum().backward()


def test_a_write_to_int8_is_rounded_and_a_refused_one_changes_nothing():
    layer = nn.Linear(48, 48).requires_grad_(False)
    fusedops.freeze(layer, "int8")
    before = layer.weight.clone()
    layer.weight[3] = X[0]
    with pytest.raises((ValueError, RuntimeError), match="infinity"):
        layer.weight[40, 0] = torch.inf
    torch.testing.assert_close(layer.weight[3].clone(), X[0], atol=1 / 250, rtol=0)
    torch.testing.assert_close(layer.weight[4:].clone(), before[4:], atol=0, rtol=1e-6)


def test_new_data_is_shared(layers):
    data = torch.randn(48, 48)
    with pytest.warns(UserWarning, match="dense until `freeze`"):
        for layer in layers:
            layer.weight.data = data
    data.mul_(2)
    assert_same(*layers)


def test_conversions(layers):
    frozen, stock = layers
    weight, held = frozen.weight, frozen(X)
    frozen.register_buffer("view", weight.detach().t())
    assert torch.equal(frozen.to("cpu").float().share_memory().view, stock.weight.t())
    assert frozen.weight is weight and type(weight) is FrozenWeight and weight.is_shared() and held.requires_grad
    with pytest.warns(UserWarning, match="dense until `freeze`"):
        assert_same(frozen.bfloat16(), stock.bfloat16())
    assert fusedops.freeze(frozen).frozen == {"": "bfloat16"} and frozen.weight is weight
    assert_same(frozen, stock)
    assert frozen.to("meta").weight.is_meta


def test_unpatch_makes_a_view_in_a_buffer_dense(layers):
    frozen, stock = layers
    frozen.register_buffer("view", frozen.weight.detach().t())
    fusedops.unpatch(frozen)
    assert type(frozen.view) is torch.Tensor and torch.equal(frozen.view, stock.weight.t())


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_frozen_tied_and_apart(duplicate):
    model = nn.Sequential(nn.Embedding(48, 48), nn.Linear(48, 48))
    model[1].weight = model[0].weight
    model[0].weight.label = "mine"
    fusedops.freeze(model, "int8")
    twin, tokens = duplicate(model), torch.arange(5)
    assert type(twin[0].weight) is FrozenWeight and twin[0].weight is twin[1].weight and twin[0].weight.label == "mine"
    expected = model(tokens)
    assert torch.equal(twin.to("cpu")(tokens), expected) and type(twin.state_dict()["1.weight"]) is torch.Tensor
    with pytest.raises(RuntimeError, match="frozen weight has no gradient"):
        twin(tokens).sum().backward()
    twin[0].weight.data.zero_()
    assert torch.equal(twin(tokens)[0], twin[1].bias) and torch.equal(model(tokens), expected)


def test_gradients(layers):
    x = X.clone().requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(layer(x).square().sum(), x) for layer in layers))
    frozen = layers[0]
    for ask in (lambda: frozen(x).sum().backward(), lambda: torch.autograd.grad(frozen(x).sum(), frozen.weight)):
        with pytest.raises(RuntimeError, match=r"frozen weight has no gradient.*unpatch"):
            ask()
    for layer in layers:
        layer.zero_grad()
        layer.weight.requires_grad_(False)
        layer(x).square().sum().backward()
    torch.testing.assert_close(*(layer.bias.grad for layer in layers))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_unpatch_gives_the_same_parameters_back(mode):
    layer, seen = nn.Linear(48, 48), []
    stock, weight, held = copy.deepcopy(layer), layer.weight, layer(X)
    weight.register_hook(seen.append)
    with mode():
        fusedops.freeze(layer)
        assert type(weight) is FrozenWeight and isinstance(weight, nn.Parameter)
        fusedops.unpatch(layer)
    assert layer.weight is weight and type(weight) is nn.Parameter and vars(weight) == {}
    assert vars(layer).keys() == vars(stock).keys() and not layer._state_dict_hooks
    for each in (layer, stock):
        each(X).sum().backward()
    assert_same(layer, stock)
    torch.testing.assert_close([weight.grad, *seen, held], [stock.weight.grad, stock.weight.grad, stock(X)])


def test_a_write_in_a_compiled_function(layers):
    def step(layer):
        layer.weight[3] = 0
        layer.weight.mul_(2)
        return layer(X)

    torch.compiler.reset()
    with torch.no_grad():
        torch.testing.assert_close(
            torch.compile(step, backend="aot_eager")(layers[0]), step(layers[1]), atol=1e-4, rtol=0
        )
    assert_same(*layers)


def test_a_compiled_model_follows_when_its_weight_is_frozen():
    def backend(graph, inputs):
        kinds.append({type(each) for each in inputs})
        return graph

    torch.compiler.reset()
    layer, kinds = nn.Sequential(nn.Linear(48, 48)), []
    compiled = torch.compile(layer, backend=backend)
    for change in (fusedops.patch, fusedops.freeze):
        change(layer)
        with torch.no_grad():
            torch.testing.assert_close(compiled(X), layer(X), atol=1e-4, rtol=0)
    assert [FrozenWeight in each for each in kinds] == [False, True]


def test_export(layers):
    frozen, stock = (layer.requires_grad_(False) for layer in layers)
    torch.export.save(torch.export.export(frozen, (X,)), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(program.module()(X), stock(X), atol=1e-4, rtol=0)


@needs_torchscript
def test_a_trace_is_refused(layers):
    with pytest.raises(RuntimeError, match=r"cannot hold a frozen weight.*unpatch"):
        torch.jit.trace(layers[0], X)


def test_autocast(layers):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(*(layer(X) for layer in layers), atol=0.02, rtol=0.02)


def test_a_wrong_input_gets_torchs_error(layers):
    for x in (X[:, 1:], X.double()):
        with torch.no_grad(), pytest.raises(RuntimeError, match=r"cannot be multiplied|dtype"):
            layers[0](x)

"""A frozen model's state dict shares its values with the model, as a stock model's does."""

import copy
import ctypes
import io
import os
import pickle
import threading
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

import fusedops
from fusedops.ops.packed import loans
from fusedops.ops.packed.weight import Packing
from tests.patching.test_frozen_weights import MODES, X, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*slower while its state dict is held")

WRITES = {
    "copy_": lambda w: w.copy_(w.flip(0)),
    "a view": lambda w: w.t()[3].fill_(2),
    "an index": lambda w: w.__setitem__(slice(5), 1.0),
    "data": lambda w: w.data.mul_(3),
    "out": lambda w: torch.add(w, 1, out=w),
    "foreach": lambda w: torch._foreach_lerp_([w], [torch.ones(48, 48)], 0.25),
    "numpy": lambda w: w.numpy().fill(0.5),
    "storage": lambda w: w.untyped_storage().fill_(0),
}


@pytest.fixture(params=[nn.Linear, Conv1D])
def pair(request):
    stock = request.param(48, 48)
    frozen = copy.deepcopy(stock)
    assert fusedops.freeze(frozen).frozen
    return frozen, stock


@MODES
@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_the_model(name, is_held, mode, pair):
    held = [layer.state_dict() for layer in pair if is_held]
    for _ in range(2):
        with mode():
            for at, layer in enumerate(pair):
                WRITES[name]((held[at] if is_held else layer.state_dict())["weight"])
        assert_same(*pair)


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda w: w.data, lambda w: w[2:], torch.Tensor.numpy])
def test_a_write_through_what_outlives_the_dict(alias, pair):
    aliases = [alias(layer.state_dict()["weight"]) for layer in pair]
    for value in (1.0, 2.0):
        assert_same(*pair)
        for each in aliases:
            each[3] = value
    assert_same(*pair)


def test_a_write_to_the_model_reaches_the_dict(pair):
    states = [layer.state_dict() for layer in pair]
    for layer, state in zip(pair, states, strict=True):
        state["weight"][0] = 1
        layer.weight.data[1] = 2
        state["weight"][2] = 3
    assert torch.equal(states[0]["weight"], states[1]["weight"])
    assert_same(*pair)


def unpatched(layer):
    fusedops.unpatch(layer)
    return layer


@pytest.mark.parametrize("use", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer)), unpatched])
def test_a_write_reaches_a_copy_that_is_made_next(use, pair):
    states = [layer.state_dict() for layer in pair]
    for state in states:
        state["weight"].neg_()
    assert_same(use(pair[0]), pair[1])


@pytest.mark.parametrize("form", ["compiled", "exported"])
def test_a_write_reaches_a_graph(form, pair):
    frozen, stock = (layer.requires_grad_(False) for layer in pair)
    states = [layer.state_dict() for layer in pair]
    if form == "compiled":
        graph = torch.compile(frozen, backend="aot_eager", fullgraph=True)
    else:
        graph = torch.export.export(frozen, (X,)).module()
    for _ in range(3):
        torch.testing.assert_close(graph(X), stock(X))
        for state in states:
            state["weight"].add_(0.01)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_dict_that_a_compiled_function_takes(breaks, pair):
    def step(layer):
        state = layer.state_dict()
        if breaks:
            torch._dynamo.graph_break()
        state["weight"].add_(0.01)
        return layer(X), state

    frozen, stock = (layer.requires_grad_(False) for layer in pair)
    compiled = torch.compile(step, backend="aot_eager")
    for _ in range(2):
        (got, ours), (expected, theirs) = compiled(frozen), step(stock)
        torch.testing.assert_close(got, expected)
        for state in (ours, theirs):
            state["weight"].neg_()
        assert_same(frozen, stock)


def test_a_buffer_that_views_the_weight_as_another_dtype(pair):
    for layer in pair:
        layer.register_buffer("bits", layer.weight.detach().view(torch.int32))
        layer.state_dict()["bits"][3] = 0
    assert_same(*pair)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_in_place(pair, tmp_path):
    frozen, stock = pair
    nn.init.normal_(stock.weight)
    dcp.save(stock.state_dict(), checkpoint_id=tmp_path)
    dcp.load(frozen.state_dict(), checkpoint_id=tmp_path)
    assert_same(frozen, stock)


def pointer_into(weight):
    memory = (ctypes.c_char * weight.nbytes).from_address(weight.data_ptr())
    return lambda byte: ctypes.memset(memory, byte, weight.nbytes)


def foreign_alias(weight):
    return torch.from_dlpack(weight).view(-1).view(torch.uint8).fill_


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("writer", [pointer_into, foreign_alias, lambda w: w.untyped_storage().fill_])
def test_a_write_that_torch_keeps_no_record_of(writer, is_shared, pair):
    states = [(layer.share_memory() if is_shared else layer).state_dict() for layer in pair]
    writers = [writer(state["weight"]) for state in states]
    if writer is not pointer_into:  # the others keep the memory alive
        states.clear()
    for byte in (0x3C, 0x3D):
        assert_same(*pair)
        for write in writers:
            write(byte)
    assert_same(*pair)


def test_a_held_dict_warns_and_a_copy_of_it_does_not(pair):
    frozen, stock = pair
    state = frozen.state_dict()
    with pytest.warns(UserWarning, match="slower while its state dict is held"):
        frozen(X)
    torch.save(state, io.BytesIO())
    state = copy.deepcopy(state)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(frozen(X), stock(X))
    assert id(frozen.weight._bytes) not in loans.active and torch.equal(state["weight"], stock.weight)


def test_a_write_reaches_a_transform(pair):
    states = [layer.requires_grad_(False).state_dict() for layer in pair]
    for _ in range(2):
        for state in states:
            state["weight"].neg_()
        torch.testing.assert_close(*(torch.func.jacrev(layer)(X[0]) for layer in pair))


def test_freeing_the_dicts_storage_leaves_the_model_whole(pair):
    state = pair[0].state_dict()
    state["weight"].untyped_storage().resize_(0)
    assert_same(*pair)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_another_process_writes_after_this_one_has_dropped_the_dict(pair):
    weights = [layer.state_dict()["weight"].share_memory_() for layer in pair]
    waiting, ready = os.pipe()
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)
        os.read(waiting, 1)
        for weight in weights:
            weight.mul_(2)
        os._exit(0)
    try:
        weights.clear()
        assert_same(*pair)
    finally:
        os.write(ready, b"1")
        os.waitpid(child, 0)
        os.close(waiting)
        os.close(ready)
    assert_same(*pair)


def test_the_copy_is_freed_with_the_dict_or_the_model():
    layer = nn.Linear(48, 48)
    fusedops.freeze(layer, "int8")
    key, packed = id(layer.weight._bytes), layer.weight._bytes.clone()
    torch.save([layer.state_dict(), layer.state_dict()], io.BytesIO())
    assert key not in loans.active and torch.equal(layer.weight._bytes, packed)
    state, expected = layer.state_dict(), layer.weight.clone().detach()
    assert key in loans.active
    del layer
    assert key not in loans.active and torch.equal(state["weight"], expected)


def test_a_stock_model_can_take_the_tensors_and_train_them():
    frozen, stock = (nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)) for _ in range(2))
    fusedops.freeze(frozen)
    stock.load_state_dict(frozen.state_dict(), assign=True)
    x = torch.randn(512, 256)
    for prepare in (id, fusedops.patch):
        prepare(stock)
        stock(x).square().mean().backward()
        torch.optim.AdamW(stock.parameters(), fused=True).step()
        with torch.no_grad():
            torch.testing.assert_close(frozen(x), stock(x))


def test_threads_share_a_model_whose_dict_was_written_to(pair):
    frozen, stock = pair
    states, results = [layer.state_dict() for layer in pair], []
    for state in states:
        state["weight"].neg_()
    threads = [threading.Thread(target=lambda: results.append(frozen(X))) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [stock(X)] * 8)


def test_a_write_between_the_forward_and_the_backward_is_an_error(pair):
    for layer in pair:
        state, loss = layer.requires_grad_(False).state_dict(), layer(X.clone().requires_grad_()).sum()
        state["weight"].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_int8_is_packed_once_for_each_write(monkeypatch):
    layer, packs, pack = nn.Linear(48, 48), [], Packing.pack
    fusedops.freeze(layer, "int8")
    monkeypatch.setattr(Packing, "pack", lambda *args: packs.append(None) or pack(*args))
    state = layer.state_dict()
    state["weight"].normal_()
    with torch.no_grad():
        assert all(torch.equal(layer(X), layer(X)) for _ in range(3)) and len(packs) == 1
        assert torch.equal(layer.state_dict()["weight"], layer.weight)


@pytest.mark.parametrize("is_held", [False, True])
def test_a_write_that_int8_refuses_raises_once_and_changes_nothing(is_held):
    layer = nn.Linear(48, 48)
    fusedops.freeze(layer, "int8")
    expected, _held = layer(X), is_held and layer.state_dict()
    layer.state_dict()["weight"].fill_(torch.inf)
    with pytest.raises((ValueError, RuntimeError), match="int8 weight cannot hold an infinity"):
        layer(X)
    assert torch.equal(layer(X), expected) and torch.equal(layer.state_dict()["weight"], layer.weight)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("shares_first", [True, False])
def test_a_held_dict_does_not_undo_the_write_of_another_process(shares_first, pair):
    states = [(layer.share_memory() if shares_first else layer).state_dict() for layer in pair]
    for layer in () if shares_first else pair:
        layer.share_memory()
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)
        for layer in pair:
            layer.weight.data.mul_(2)
        os._exit(0)
    os.waitpid(child, 0)
    torch.save(states[0], io.BytesIO())
    assert_same(*pair)
    assert torch.equal(pair[0].state_dict()["weight"], pair[1].weight)


def test_one_dict_outlives_another_that_was_given_new_data(pair):
    for layer in pair:
        kept, other = layer.state_dict(), layer.state_dict()
        other["weight"].data = other["weight"].half()
        del other
        kept["weight"].neg_()
    assert_same(*pair)


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: FlopCounterMode(display=False)])
def test_a_copy_and_its_dict_that_were_made_in_a_context(context, pair):
    with context():
        copies = [copy.deepcopy(layer) for layer in pair]
        states = [layer.state_dict() for layer in copies]
        for state in states:
            state["weight"].neg_()
    assert_same(*copies)

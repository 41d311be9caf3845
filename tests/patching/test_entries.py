"""What ordinary Python can see of a patched module, and the ways of copying and wrapping one."""

import copy
import gc
import inspect
import pickle
import subprocess
import sys
import threading
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode, has_torch_function

import fusedops
from tests.contract.checks import assert_same
from tests.nn.checks import never_unfused, patched_copy, randomized, results, sample
from tests.op_calls import RecordCalls
from tests.patching import models
from tests.patching.own_models import WIDTH, gpt, tokens

pytestmark = never_unfused


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(WIDTH)), 0.1

    def forward(self, x, unused: int = 0):
        return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)


def is_in_a_mode():
    return has_torch_function((torch.ones(1),))


def test_no_class_function_or_global_changes():
    model = gpt(0.2)
    classes = [type(each) for each in model.modules()]
    before = [dict(vars(each)) for each in (*classes, F, torch.Tensor)]
    fusedops.patch(model, keep_logits=False)
    model(tokens(), tokens())
    assert [type(each) for each in model.modules()] == classes and not is_in_a_mode()
    assert [dict(vars(each)) for each in (*classes, F, torch.Tensor)] == before


def test_forward_shows_the_classs_signature():
    stock, patched = Scaled(), patched_copy(Scaled())
    for describe in (inspect.signature, inspect.getfullargspec, inspect.ismethod, lambda method: method.__name__):
        assert describe(patched.forward) == describe(stock.forward)


def replica(module):
    made = module._replicate_for_data_parallel()
    made.weight = module.weight * 1
    return made


def converted(module):
    made = type("Subclass", (Scaled,), {})()
    vars(made).update(vars(module))
    return made


COPIES = [copy.copy, copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), replica, converted]


@pytest.mark.parametrize("duplicate", COPIES, ids=["shallow", "deep", "pickle", "replica", "dictionary"])
def test_a_copy_runs_fused_on_its_own_attributes(duplicate):
    stock, x = randomized(Scaled()), sample(3, WIDTH)
    first = patched_copy(stock)
    second = duplicate(first)
    second.eps = 5.0
    with RecordCalls() as record:
        got = second(x), second.forward(x), first(x)
    before, stock.eps = stock(x), 5.0
    assert_same(got, (stock(x), stock(x), before))
    assert record.count("rms_norm") == 3


def test_a_model_that_has_run_is_freed_without_the_garbage_collector():
    model = gpt(0.2)
    gc.disable()
    try:
        fusedops.patch(model, keep_logits=False)
        model(tokens(), tokens())[1].backward()
        references = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
        del model
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_a_method_that_outlives_its_module_says_so():
    forward = patched_copy(Scaled()).forward
    with pytest.raises(ReferenceError, match="keep a reference to the module"):
        forward(torch.ones(WIDTH))


def test_an_interrupt_leaves_no_mode_behind():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = gpt()
    fusedops.patch(model, keep_logits=False)
    with model.block.attention.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(tokens(), tokens())
    assert not is_in_a_mode() and model(tokens(), tokens())[0] is None


def test_another_thread_is_outside_the_scope():
    model, seen = patched_copy(gpt()), []

    def look(*_):
        thread = threading.Thread(target=lambda: seen.append(is_in_a_mode()))
        thread.start(), thread.join()
        seen.append(is_in_a_mode())

    model.block.attention.register_forward_hook(look)
    model(tokens())
    assert seen == [False, True]


@pytest.mark.parametrize("order", ["wrap patch unpatch patch", "patch wrap unpatch patch", "patch wrap copy unpatch"])
def test_a_wrapper_of_forward_runs_once_whenever_it_came(order):
    stock = gpt()
    model, runs, is_patched, is_wrapped = copy.deepcopy(stock), [], False, False
    for step in order.split():
        if step == "wrap":
            is_wrapped = True
            model.forward = lambda *args, inner=model.forward: runs.append(None) or inner(*args)
        elif step == "copy":
            model._old_forward = model.forward.__kwdefaults__["inner"]  # as accelerate keeps it
            copied = copy.deepcopy(model)
            assert_same(copied._old_forward(tokens()), stock(tokens()))
        else:
            getattr(fusedops, step)(model)
            is_patched = step == "patch"
        runs.clear()
        with RecordCalls() as record:
            assert_same(model(tokens(), tokens()), stock(tokens(), tokens()))
        assert record.count("cross_entropy") == is_patched and len(runs) == is_wrapped


WRAPPED = [
    *((F, name) for name in ("dropout", "linear", "scaled_dot_product_attention", "cross_entropy", "rms_norm", "gelu")),
    *((F, "embedding"), (torch.Tensor, "unflatten"), (torch.Tensor, "permute")),
]


@pytest.mark.parametrize(("owner", "name"), WRAPPED, ids=[name for _, name in WRAPPED])
def test_a_wrapper_of_a_torch_function_runs_once_for_each_call(owner, name, monkeypatch):
    stock, original, runs = gpt(0.2), getattr(owner, name), []
    patched = patched_copy(stock)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: runs.append(None) or original(*args, **kwargs))
    outcomes = []
    for model in (stock, patched):
        runs.clear()
        torch.manual_seed(1)
        with RecordCalls() as record, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fusedops.* has been replaced")
            loss = model(tokens(), tokens())[1]
        outcomes.append((loss, len(runs)))
    assert_same(*outcomes)
    assert runs and record.count("sdpa") == record.count("cross_entropy") == 1 and record.count("dropout") >= 2


def test_a_wrapper_that_came_before_the_import_runs_once_for_each_call():
    script = """
import functools, torch, torch.nn.functional as F
runs = []
def counted(function):
    return functools.wraps(function)(lambda *args, **kw: runs.append(function.__name__) or function(*args, **kw))
F.dropout, F.linear, F.relu = counted(F.dropout), counted(F.linear), counted(F.relu)
import fusedops
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Linear(8, 8))
fusedops.patch(model)
model(torch.ones(3, 8))
assert runs == ["linear", "relu", "dropout", "linear"], runs
assert "dropout" in fusedops.patch(model).calls.values()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=600)


def test_a_users_mode_sees_torchs_calls_and_ours_run_below_it():
    class Seen(TorchFunctionMode):
        def __init__(self):
            super().__init__()
            self.functions = []

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.functions += [function] if getattr(function, "__name__", "") in vars(F) else []
            return function(*args, **(kwargs or {}))

    stock = gpt()
    patched = patched_copy(stock)
    with Seen() as expected:
        stock(tokens(), tokens())
    with torch.device("cpu"), Seen() as got, RecordCalls() as record, pytest.warns(UserWarning, match="function mode"):
        patched(tokens(), tokens())
    assert got.functions == expected.functions and record.count("sdpa") == 1


@pytest.mark.parametrize("name", ["bert", "gpt2", "encoder"])
def test_a_patched_model_repeats_stocks_run_from_the_same_seed(name):
    if name == "encoder":
        stock, inputs = randomized(nn.TransformerEncoderLayer(WIDTH, 2, 40, 0.2)), {"src": sample(7, 3, WIDTH)}
    else:
        rates = (
            ("hidden_dropout_prob", "attention_probs_dropout_prob") if name == "bert" else ("resid_pdrop", "attn_pdrop")
        )
        model = models.hugging_face(name, **dict.fromkeys(rates, 0.2))
        stock, inputs = model.stock.train(), model.inputs
    outcomes = []
    for each in (stock, patched_copy(stock)):
        torch.manual_seed(1)
        outcomes.append((results(each, **inputs), torch.get_rng_state()))
    assert_same(*outcomes)
    assert fusedops.patch(each).fused and any("dropout" in kinds for kinds in fusedops.patch(each).calls.values())


def test_a_child_that_refers_to_its_parent_can_be_copied():
    parent = nn.Sequential(nn.Linear(WIDTH, 40), nn.ReLU(), nn.Linear(40, WIDTH))
    parent[0].owners, x = [parent], torch.randn(3, WIDTH)
    fusedops.patch(parent)
    for child in (copy.deepcopy(parent[0]), pickle.loads(pickle.dumps(parent[0]))):
        assert_same(child.owners[0](x), parent(x))


class WithHelper(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)

    def forward(self, x):
        return self.helper(x).sin() * self.forward.scale

    forward.scale = 2

    def helper(self, x):
        return self.down(self.up(x).relu())


@pytest.mark.parametrize("name", ["forward", "helper"])
@pytest.mark.parametrize("is_patched_first", [False, True])
def test_a_method_taken_from_another_patched_module_stays_that_modules(name, is_patched_first):
    module, other, x = Scaled(), patched_copy(randomized(WithHelper())), sample(3, WIDTH)
    if is_patched_first:
        fusedops.patch(module)
    module.forward = getattr(other, name)
    expected = getattr(other, name)(x)
    for change in (fusedops.patch, fusedops.unpatch):
        change(module)
        assert_same([module(x), copy.copy(module)(x)], [expected, expected])


def test_a_method_that_was_kept_is_not_changed_by_an_edit_of_the_class():
    class Edited(WithHelper):
        pass

    module, x = patched_copy(randomized(Edited())), sample(3, WIDTH)
    kept, expected = module.helper, module.helper(x)
    Edited.helper = lambda self, x, factor=2: kept(x) * factor
    with pytest.warns(UserWarning, match="runs unfused"):
        assert_same([module.helper(x), kept(x)], [2 * expected, expected])
    assert inspect.signature(module.helper).parameters.keys() == {"x", "factor"}


@pytest.mark.parametrize("helper", [staticmethod(torch.neg), mock.Mock(side_effect=torch.neg)])
def test_the_class_may_get_any_callable_for_a_method(helper):
    module, x = patched_copy(randomized(WithHelper())), sample(3, WIDTH)
    before = module(x)
    with mock.patch.object(WithHelper, "helper", helper):
        assert_same(module(x), -2 * x.sin())
    assert_same(module(x), before)


def test_a_class_whose_new_takes_arguments_can_be_copied():
    class Sized(Scaled):
        def __new__(cls, size):
            return super().__new__(cls)

        def __init__(self, size):
            super().__init__()

        def __getnewargs__(self):
            return (WIDTH,)

    assert type(copy.deepcopy(patched_copy(Sized(WIDTH)))) is Sized


def test_a_subclass_is_not_plain_for_being_called_tensor():
    class Tensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            out = super().__torch_function__(function, types, args, kwargs)
            return out * 2 if function is F.linear else out

    stock, x = randomized(WithHelper()), sample(3, WIDTH).as_subclass(Tensor)
    with pytest.warns(UserWarning, match="runs unfused"):
        assert torch.equal(patched_copy(stock)(x), stock(x))

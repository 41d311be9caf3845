"""A model's own calls of attention, dropout and the loss."""

import copy
import functools
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import dropout
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fusedops
from tests.contract.checks import assert_identical, assert_same
from tests.nn.checks import assert_matches, never_unfused, patched_copy, randomized, results, sample
from tests.op_calls import SEES_INNER_CALLS, RecordCalls
from tests.patching.own_models import BATCH, HEADS, LENGTH, VOCABULARY, WIDTH, Attention, gpt, tokens
from tests.torchscript import needs_torchscript

pytestmark = never_unfused

EVERY_OPERATOR = {"feedforward": 1, "rms_norm": 2, "sdpa": 1, "cross_entropy": 1}
SCALE = 1.0
CALLS = 0


def module_with(forward, **attributes):
    module = type("Module", (nn.Module,), {"forward": forward})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def activations():
    return sample(BATCH, LENGTH, WIDTH)


def count(name, module, *inputs):
    with RecordCalls() as record:
        module(*inputs)
    return record.count(name)


@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_hand_written_gpt(duplicate):
    stock = gpt()
    patched = duplicate(patched_copy(stock))
    assert_matches(patched, stock, tokens(), tokens(), calls=EVERY_OPERATOR)
    assert fusedops.patch(patched).calls == {
        "": "cross-entropy",
        "block.norm1": "RMS norm",
        "block.attention": "attention",
        "block.norm2": "RMS norm",
    }
    fusedops.unpatch(patched)
    assert [type(each) for each in patched.modules()] == [type(each) for each in stock.modules()]


def test_nothing_else_is_redirected():
    stock, before = gpt(0.5), dict(vars(F))
    patched_copy(stock)(tokens(), tokens())
    assert count("", stock, tokens(), tokens()) == 0 and vars(F) == before


def helper(x):
    return torch.nn.functional.dropout(x, 0.5)


class Processor:
    """As diffusers has them: no module."""

    def __call__(self, x):
        return F.dropout(x)


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


SPELLINGS = {
    "F": lambda m, x: F.dropout(x, p=0.5),
    "nn": lambda m, x: nn.functional.dropout(x),
    "imported": lambda m, x: dropout(x),
    "helper": lambda m, x: helper(x),
    "decorated": decorated(lambda m, x: F.dropout(x)),
    "nested": lambda m, x: (lambda: F.dropout(x))(),
    "an object's method": lambda m, x: Processor()(x),
    "attribute": lambda m, x: m.function(x),
    "layer": lambda m, x: m.layer(x),
}


@pytest.mark.parametrize("forward", SPELLINGS.values(), ids=SPELLINGS)
def test_a_call_is_found_however_it_is_spelled(forward):
    patched = patched_copy(module_with(forward, function=F.dropout, layer=nn.Dropout()))
    assert count("dropout", patched, activations()) == 1
    assert (patched(activations()) == 0).double().mean().item() == pytest.approx(0.5, abs=0.03)


def test_globals_stay_live(monkeypatch):
    def counting(self, x):
        global CALLS
        CALLS += 1
        return F.dropout(x, 0.0)

    x, before = activations(), CALLS
    patched_copy(module_with(counting))(x)
    assert before + 1 == CALLS
    patched = patched_copy(module_with(lambda m, x: F.dropout(x, 0.0) * SCALE))
    assert_identical(patched(x), x)
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0)
    assert_identical(patched(x), 2 * x)
    monkeypatch.setattr(F, "dropout", lambda x, p: -x)
    assert_identical(patched(x), -2 * x)


def test_a_loss_layer_made_in_the_call_is_still_one():
    def forward(self, logits, targets, other):
        layer = nn.CrossEntropyLoss(label_smoothing=0.1)
        assert isinstance(layer, nn.CrossEntropyLoss) and isinstance(other, nn.CrossEntropyLoss)
        return layer(logits, targets)

    stock, inputs = module_with(forward), (sample(BATCH * LENGTH, VOCABULARY), tokens().flatten())
    assert_matches(patched_copy(stock), stock, *inputs, nn.CrossEntropyLoss(), calls={"cross_entropy": 1})


@pytest.mark.parametrize("batch_first", [False, True])
def test_multihead_attention(batch_first):
    stock = randomized(nn.MultiheadAttention(WIDTH, HEADS, batch_first=batch_first))
    patched, x = patched_copy(stock), activations() if batch_first else sample(LENGTH, BATCH, WIDTH)
    masks = {"key_padding_mask": torch.arange(LENGTH) >= torch.linspace(9, LENGTH, BATCH)[:, None]}
    assert_matches(patched, stock, x, x, x, need_weights=False, calls={"sdpa": int(SEES_INNER_CALLS)}, **masks)
    assert_matches(patched, stock, x, x, x, calls={"sdpa": 0}, **masks)  # it returns the matrix


LAYOUTS = {
    "heads first": lambda: sample(3, HEADS, 7, 16),
    "heads last": lambda: sample(3, 7, HEADS, 16).transpose(1, 2),
    "sequence first": lambda: sample(7, 3, HEADS, 16).permute(1, 2, 0, 3),
    "a third of a projection": lambda: sample(3, 7, 3, HEADS, 16)[:, :, 1].transpose(1, 2),
    "no batch": lambda: sample(7, HEADS, 16).transpose(0, 1),
}


@pytest.mark.parametrize("rate", [0.0, 0.5])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_attention_has_torchs_strides(rate, layout):
    module, q = module_with(lambda m, q: F.scaled_dot_product_attention(q, q, q, dropout_p=rate)), layout()
    assert count("sdpa", patched_copy(module), q) == 1
    assert patched_copy(module)(q).stride() == module(q).stride()


def test_attention_with_dropout_may_be_changed_in_place():
    stock = module_with(lambda m, q: F.dropout(F.scaled_dot_product_attention(q, q, q, dropout_p=0.5), inplace=True))
    q = LAYOUTS["heads first"]().detach().requires_grad_()
    got, expected = (torch.manual_seed(1) and results(module, q) for module in (patched_copy(stock), stock))
    assert_same(got, expected)


class Checkpointed(nn.Module):
    """Each way in which a part with dropout is handed to `checkpoint`, within a method that has dropout itself."""

    def __init__(self):
        super().__init__()
        self.attention, self.model = Attention(0.3), gpt(0.3).block
        self.unseen = {"function": lambda x: F.dropout(x, 0.3)}

    def method(self, x):
        return F.dropout(x.sin(), 0.3)

    def forward(self, x, run):
        for part in (self.attention, self.model, self.method, helper, self.unseen["function"], lambda x: F.dropout(x)):
            x = x + run(part, F.dropout(x, 0.1))
        return x


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks(reentrant):
    patched, x = patched_copy(randomized(Checkpointed())), activations()
    torch.manual_seed(1)
    with RecordCalls() as record:
        expected = results(patched, x, lambda part, x: part(x))
    assert (record.count("sdpa"), record.count("feedforward")) == (2, 1) and record.count("dropout") >= 11
    torch.manual_seed(1)
    assert_same(results(patched, x, functools.partial(checkpoint, use_reentrant=reentrant)), expected)


def test_checkpointing_a_small_block_whose_dropout_is_on_in_eval_mode():
    block, x = patched_copy(gpt(0.3).block.mlp).eval(), sample(3, WIDTH)
    block[3].train()
    gradients = []
    for run in (block, functools.partial(checkpoint, block, use_reentrant=True)):
        torch.manual_seed(1)
        gradients.append(results(module_with(lambda m, x, run=run: run(x)), x))
    assert_same(*gradients)


def test_with_lora_on_every_linear_layer_all_but_the_feedforward_stays_fused():
    peft = pytest.importorskip("peft")

    def with_lora(model):
        torch.manual_seed(1)
        names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        return peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False), model)

    stock = gpt()
    patched = with_lora(patched_copy(stock))
    with pytest.warns(UserWarning, match="Sequential runs unfused, because `0` is a peft"):
        assert_matches(patched, with_lora(stock), tokens(), tokens(), calls=EVERY_OPERATOR | {"feedforward": 0})


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@needs_torchscript
def test_a_trace_records_torchs_own_calls():
    stock, x = randomized(Attention(0.3)), activations()
    patched = patched_copy(stock)
    graphs = [torch.jit.trace(module, x, check_trace=False).inlined_graph for module in (patched, stock)]
    assert [node.kind() for node in graphs[0].nodes()] == [node.kind() for node in graphs[1].nodes()]


def test_export_records_torchs_own_calls():
    patched = patched_copy(randomized(Attention(0.3)))
    assert "fusedops" not in str(torch.export.export(patched, (activations(),)).graph)


def test_the_encoders_fast_path_has_torchs_dtype_under_autocast():
    stock, x = nn.TransformerEncoderLayer(WIDTH, HEADS, 40, batch_first=True).eval(), torch.randn(2, 5, WIDTH)
    with torch.no_grad(), torch.autocast("cpu"):
        assert_identical(patched_copy(stock)(x), stock(x))


def test_selective_checkpointing_may_keep_any_result():
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.PREFER_RECOMPUTE if "mm" in str(op) else CheckpointPolicy.MUST_SAVE

    def forward(self, x):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        return checkpoint(self.layer, x, use_reentrant=False, context_fn=contexts)

    stock, x = module_with(forward, layer=randomized(nn.TransformerEncoderLayer(WIDTH, HEADS, 40, 0.0))), activations()
    assert_same(results(patched_copy(stock), x), results(stock, x))

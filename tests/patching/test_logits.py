"""`keep_logits=False`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusedops
from tests.contract.checks import assert_same
from tests.nn.checks import never_unfused, results
from tests.op_calls import RecordCalls
from tests.patching.models import GPT, VOCABULARY, gpt, tokens


def without_logits(stock):
    patched = copy.deepcopy(stock)
    fusedops.patch(patched, keep_logits=False)
    return patched


def loss_and_gradients(model, *inputs, **options):
    model.zero_grad()
    out = model(*inputs, **options)
    loss = out[1] if isinstance(out, tuple) else out.loss
    loss.backward()
    return loss, [parameter.grad for parameter in model.parameters()]


def assert_trains_alike(patched, stock, linear_losses):
    with RecordCalls() as record:
        got = loss_and_gradients(patched, tokens(), tokens())
    assert record.count("linear_cross_entropy") == linear_losses
    assert_same(got, loss_and_gradients(stock, tokens(), tokens()))


def with_loss(loss):
    return gpt(cls=type("Model", (GPT,), {"loss": lambda self, logits, targets: loss(logits, targets)}))


def usual(logits, targets, **options):
    return F.cross_entropy(logits.reshape(-1, VOCABULARY), targets.reshape(-1), **options)


@never_unfused
def test_logits_are_left_out_only_in_training_with_labels():
    stock = gpt()
    patched = pickle.loads(pickle.dumps(without_logits(stock)))
    assert_trains_alike(patched, stock, 1)
    assert patched(tokens(), tokens())[0] is None and "forward" not in vars(patched.head)
    assert type(patched(tokens())[0]) is torch.Tensor
    assert_same(results(patched, tokens()), results(stock, tokens()))
    with torch.no_grad():
        assert_same(patched(tokens(), tokens()), stock(tokens(), tokens()))
    assert_same(patched.eval()(tokens(), tokens()), stock(tokens(), tokens()))


def test_the_choice_lasts_until_it_is_changed():
    patched = without_logits(gpt())
    assert "returns None for its logits" in fusedops.patch(patched).notes[""]
    assert not fusedops.patch(patched, keep_logits=True).notes and patched(tokens(), tokens())[0] is not None
    assert "changes nothing" in fusedops.patch(patched.block, keep_logits=False).notes[""]
    with pytest.raises(TypeError, match="keep_logits must be True, False or None, got 'no'"):
        fusedops.patch(patched, keep_logits="no")


FUSED = {
    "shifted": lambda logits, targets: usual(logits[..., :-1, :].contiguous(), targets[:, 1:]),
    "scaled": lambda logits, targets: usual(0.5 * logits / 3, targets),
    "options": lambda logits, targets: usual(logits, targets, ignore_index=3, label_smoothing=0.1, reduction="sum"),
    "by row": lambda logits, targets: usual(logits.to(logits.device), targets, reduction="none").square().mean(),
}


@never_unfused
@pytest.mark.parametrize("loss", FUSED.values(), ids=FUSED)
def test_reshaping_slicing_and_scaling_need_no_logits(loss):
    stock = with_loss(loss)
    assert_trains_alike(without_logits(stock), stock, 1)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def written_through_a_view(logits, targets):
    scaled = logits * 2
    logits[:, :5].mul_(3)
    return usual(logits, targets) + usual(scaled, targets)


COMPUTED = {
    "soft cap": (lambda logits, targets: usual(torch.tanh(logits / 2) * 2, targets), 0),
    "fewer classes": (
        lambda logits, targets: F.cross_entropy(logits[..., :50].flatten(0, 1), targets.view(-1) % 50),
        0,
    ),
    "classes second": (lambda logits, targets: F.cross_entropy(logits.transpose(1, 2), targets), 0),
    "probabilities": (
        lambda logits, targets: F.cross_entropy(logits[0], F.one_hot(targets[0], VOCABULARY).double()),
        0,
    ),
    "z-loss": (lambda logits, targets: usual(logits, targets) + logits.logsumexp(-1).square().mean(), 1),
    "own function": (lambda logits, targets: usual(Doubled.apply(logits), targets), 0),
    "in place": (written_through_a_view, 0),
}


@pytest.mark.parametrize(("loss", "linear_losses"), COMPUTED.values(), ids=COMPUTED)
def test_any_other_use_gets_the_logits(loss, linear_losses):
    stock = with_loss(loss)
    patched = without_logits(stock)
    with pytest.warns(UserWarning, match="runs unfused, because it takes `.*` of its logits"):
        assert_trains_alike(patched, stock, linear_losses)
    assert_same(patched(tokens(), tokens())[0], stock(tokens(), tokens())[0])


def test_a_head_with_a_hook_is_called():
    stock = gpt()
    stock.head.register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.warns(UserWarning, match="`head` has hooks"):
        assert_trains_alike(without_logits(stock), stock, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_head_is_computed(reentrant):
    class Model(GPT):
        def forward(self, tokens, targets):
            return None, checkpoint(
                lambda x: self.loss(self.head(x), targets), self.embedding(tokens), use_reentrant=reentrant
            )

    stock = gpt(cls=Model)
    assert_trains_alike(without_logits(stock), stock, 0)


@never_unfused
@pytest.mark.parametrize("autocast", [False, True])
def test_a_transformers_model_honours_num_items_in_batch(autocast):
    families = pytest.importorskip("tests.patching.families")
    stock = families.build("llama")
    patched, inputs = without_logits(stock), families.batch(stock) | {"num_items_in_batch": torch.tensor(1000)}
    with torch.autocast("cpu", enabled=autocast):
        out, expected = patched(**inputs), stock(**inputs).loss
    assert out.logits is None and "logits" not in out and out[0] is out.loss
    torch.testing.assert_close(out.loss, expected, **({"rtol": 2**-9, "atol": 0} if autocast else {}))

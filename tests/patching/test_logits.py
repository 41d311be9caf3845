"""`keep_logits=False`."""

import copy
import dataclasses
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusedops
from tests.contract.checks import assert_same
from tests.nn.checks import never_unfused, results
from tests.op_calls import RecordCalls
from tests.patching.own_models import GPT, VOCABULARY, gpt, tokens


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
    assert patched(tokens(), tokens())[0] is None
    assert type(patched(tokens())[0]) is torch.Tensor
    assert_same(results(patched, tokens()), results(stock, tokens()))
    with torch.no_grad():
        assert_same(patched(tokens(), tokens()), stock(tokens(), tokens()))
    assert_same(patched.eval()(tokens(), tokens()), stock(tokens(), tokens()))


def test_the_choice_lasts_until_it_is_changed():
    patched = without_logits(gpt())
    assert "has not yet been called" in fusedops.patch(patched).notes[""]
    patched(tokens(), tokens())
    assert fusedops.patch(patched).notes[""].startswith("returned None for its logits")
    patched(tokens())
    assert fusedops.patch(patched).notes[""].endswith("because they went into no cross-entropy loss")
    assert not fusedops.patch(patched, keep_logits=True).notes and patched(tokens(), tokens())[0] is not None
    assert "changes nothing" in fusedops.patch(patched.dropout, keep_logits=False).notes[""]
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
        out, expected = (torch.manual_seed(1) and model(**inputs) for model in (patched, stock))
    assert out.logits is None and "logits" not in out and out[0] is out.loss
    torch.testing.assert_close(out.loss, expected.loss, **({"rtol": 2**-9, "atol": 0} if autocast else {}))


@dataclasses.dataclass(frozen=True)
class Output:
    logits: torch.Tensor
    loss: torch.Tensor


def with_forward(forward):
    stock = gpt(cls=type("Model", (GPT,), {"forward": lambda self, x, y: forward(self, self.embedding(x), y)}))
    return without_logits(stock), stock


@never_unfused
def test_logits_in_a_dataclass_are_left_out_too():
    patched, stock = with_forward(lambda m, hidden, y: Output(logits := m.head(hidden), usual(logits, y)))
    assert patched(tokens(), tokens()).logits is None
    assert_trains_alike(patched, stock, 1)


def test_logits_that_are_stored_are_those_of_their_own_step():
    def forward(model, hidden, targets):
        model.last = model.head(hidden)
        return None, usual(model.last, targets)

    patched, stock = with_forward(forward)
    with pytest.warns(UserWarning, match="it stores its logits"):
        assert_trains_alike(patched, stock, 1)
    torch.nn.init.zeros_(patched.head.weight)
    assert type(patched.last) is torch.Tensor
    assert_same(patched.last, stock.last)


def changes_the_input(model, hidden, targets):
    logits = model.head.requires_grad_(False)(hidden)
    hidden += 1
    return None, usual(logits, targets)


def changes_the_weight(model, hidden, targets):
    logits = model.head(hidden)
    model.head.weight.data.mul_(0.5)
    return None, usual(logits, targets)


def checkpoints_the_loss(model, hidden, targets):
    return None, checkpoint(usual, model.head(hidden), targets, use_reentrant=False)


def turns_autocast_on(model, hidden, targets):
    logits = torch.nn.functional.linear(hidden, model.head.weight)
    with torch.autocast("cpu"):
        return None, usual(logits, targets)


def looks_in_inference_mode(model, hidden, targets):
    logits = model.head(hidden)
    with torch.inference_mode():
        logits.argmax(-1)
    return None, usual(logits, targets)


def looks_in_a_transform(model, hidden, targets):
    logits = model.head(hidden)
    torch.func.grad(usual)(logits, targets)
    return None, usual(logits, targets)


def caps_in_a_compiled_function(model, hidden, targets):
    return None, usual(torch.compile(lambda x: x.tanh() * 3, backend="eager")(model.head(hidden)), targets)


@pytest.mark.filterwarnings("ignore:fusedops.* runs unfused")
@pytest.mark.parametrize(
    ("forward", "linear_losses"),
    [
        (changes_the_input, 1),
        (changes_the_weight, 0),
        (checkpoints_the_loss, 0),
        (turns_autocast_on, 1),
        (looks_in_inference_mode, 0),
        (looks_in_a_transform, 0),
        (caps_in_a_compiled_function, 0),
    ],
)
def test_the_product_is_as_it_was_where_it_was_called(forward, linear_losses):
    patched, stock = (model.float() for model in with_forward(forward))
    with RecordCalls() as record:
        got = loss_and_gradients(patched, tokens(), tokens())
    assert record.count("linear_cross_entropy") == linear_losses
    torch.testing.assert_close(got, loss_and_gradients(stock, tokens(), tokens()))


def test_another_thread_gets_real_logits_during_a_step():
    def forward(model, hidden, targets):
        thread = threading.Thread(target=lambda: seen.append(type(model.head(hidden))))
        thread.start(), thread.join()
        return None, usual(model.head(hidden), targets)

    seen = []
    assert_trains_alike(*with_forward(forward), 1)
    assert seen == [torch.Tensor] * 2


def test_a_transform_gets_the_logits():
    def gradients(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, (inputs, inputs))[1]

        return torch.func.grad(loss)(dict(model.named_parameters()))

    stock, inputs = gpt(), tokens()
    assert_same(gradients(without_logits(stock)), gradients(stock))


@never_unfused
def test_logits_are_left_out_under_accelerates_mixed_precision():
    accelerate, families = map(pytest.importorskip, ["accelerate", "tests.patching.families"])
    model = without_logits(families.build("llama"))
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        out = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)(**families.batch(model))
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert out.logits is None and fusedops.patch(model).notes[""].startswith("returned None")


def test_a_hook_on_the_logits_cannot_come_after_the_fused_loss():
    def forward(model, hidden, targets):
        usual(logits := model.head(hidden), targets)
        logits.register_hook(lambda gradient: 2 * gradient)

    with pytest.raises(RuntimeError, match="`register_hook` came after the fused loss"):
        with_forward(forward)[0](tokens(), tokens())

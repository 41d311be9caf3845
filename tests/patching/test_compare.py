import copy

import pytest
import torch
from torch import nn

import fusedops
from tests.contract.checks import assert_identical
from tests.patching.models import gpt, tokens


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr("fusedops.patching.comparing._SHORTEST_TURN", 0)


def train(model):
    _, loss = model.train()(tokens(), tokens())
    loss.backward()
    return loss


@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_prints_agreement_time_memory_and_what_ran_and_leaves_the_model(rate, capsys):
    model = gpt(rate)
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    result = fusedops.compare(model, train, rounds=1)
    assert capsys.readouterr().out == f"{result}\n"
    assert all(word in str(result) for word in ("gradients differ by", "ms", "MiB", "fused   block.mlp: Sequential"))
    assert 0 < result.differences["gradients"] < 1e-12 and result.differences["results"] < 1e-12
    assert result.in_eval_mode == (rate > 0) and min(result.peak_bytes.values()) > 0 and result.speedup > 0
    assert result.fused["block.attention"] == ("attention, dropout" if rate else "attention") and not result.unfused
    assert [type(each) for each in model.modules()] == [type(each) for each in before.modules()]
    assert_identical(model.state_dict(), before.state_dict())
    assert all(each.grad is None for each in model.parameters()) and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.small_calls
def test_says_why_the_others_did_not_run_fused():
    model = gpt()
    model.block.mlp[0].register_forward_hook(lambda *_: None)
    model.spare = nn.RMSNorm(4)
    fusedops.patch(model)
    result = fusedops.compare(model, lambda model: model(tokens()[:1, :3])[0], rounds=1)
    assert result.unfused == {
        "block.attention": "attention, because its input is too small to gain",
        "block.mlp": "Sequential, because `0` has hooks",
        "spare": "the step did not call it",
    }
    assert list(result.fused) == ["block.norm1", "block.norm2"] and list(result.differences) == ["results"]


def test_shows_a_disagreement():
    def step(model):
        return torch.tensor([1.0, 4.0 if type(model.dropout) is nn.Dropout else 3.0])

    assert fusedops.compare(gpt(), step, rounds=1).differences == {"results": 0.25}


def test_without_logits():
    result = fusedops.compare(gpt(), lambda model: model(tokens(), tokens()), keep_logits=False, rounds=1)
    assert result.differences["results"] < 1e-12 and result.fused[""] == "GPT"


def test_refuses_what_it_cannot_run():
    with pytest.raises(TypeError, match="step must be a function of a model, got int"):
        fusedops.compare(gpt(), 3)
    with pytest.raises(ValueError, match="rounds must be"):
        fusedops.compare(gpt(), train, rounds=0)
    with pytest.raises(ValueError, match="meta device"):
        fusedops.compare(gpt().to("meta"), train)

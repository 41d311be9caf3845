import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fusedops
from tests.contract.checks import assert_identical
from tests.patching.own_models import gpt, tokens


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
    assert not result.in_eval_mode and min(result.peak_bytes.values()) > 0 and result.speedup > 0
    assert result.fused["block.attention"] == ("attention, dropout" if rate else "attention") and not result.unfused
    assert [type(each) for each in model.modules()] == [type(each) for each in before.modules()]
    assert_identical(model.state_dict(), before.state_dict())
    assert all(each.grad is None for each in model.parameters()) and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.small_calls
def test_says_why_the_others_did_not_run_fused():
    model = gpt()
    model.block.mlp[0].register_forward_hook(lambda *_: None)
    model.spare = nn.GRU(4, 4)
    fusedops.patch(model)
    result = fusedops.compare(model, lambda model: model(tokens()[:2])[0], rounds=1)
    assert result.unfused == {
        "block.norm1": "RMS norm, because its input is too small to gain",
        "block.attention": "attention, because its input is too small to gain",
        "block.norm2": "RMS norm, because its input is too small to gain",
        "block.mlp": "Sequential, because `0` has hooks",
        "spare": "the step did not call it",
    }
    assert not result.fused.get("block.mlp") and list(result.differences) == ["results"]


def test_shows_a_disagreement():
    def step(model):
        return torch.tensor([1.0, 4.0 if "forward" not in vars(model) else 3.0])

    assert fusedops.compare(gpt(), step, rounds=1).differences == {"results": 0.25}


def test_without_logits():
    result = fusedops.compare(gpt(), lambda model: model(tokens(), tokens()), keep_logits=False, rounds=1)
    assert result.differences["results"] < 1e-12 and result.fused[""] == "linear cross-entropy"


def test_refuses_what_it_cannot_run():
    with pytest.raises(TypeError, match="step must be a function of a model, got int"):
        fusedops.compare(gpt(), 3)
    with pytest.raises(ValueError, match="rounds must be"):
        fusedops.compare(gpt(), train, rounds=0)
    with pytest.raises(ValueError, match="meta device"):
        fusedops.compare(gpt().to("meta"), train)


def test_leaves_alone_a_child_that_a_lambda_holds():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)
            self.function = lambda x: self.norm(x)

        def forward(self, x):
            return self.function(x)

    model, x = Model(), torch.randn(8, 4)
    model.norm.bias.grad = gradient = torch.ones(4)
    before = copy.deepcopy(model.state_dict())
    result = fusedops.compare(model, lambda model: model(x).sin().sum().backward(), rounds=1)
    assert result.differences == {"gradients": 0}
    assert model.norm.weight.grad is None and model.norm.bias.grad is gradient and (gradient == 1).all()
    assert_identical(model.state_dict(), before)


def test_says_which_side_is_nearer_to_float64():
    def step(model):
        loss = train(model)
        return loss + 1e-3 * (loss.dtype == torch.float32 and "forward" not in vars(model))  # an error of stock's alone

    result = fusedops.compare(gpt(0.2).float(), step, rounds=1)
    assert result.errors["results"]["patched"] < 1e-5 < result.errors["results"]["stock"]
    assert "float64 patched is nearer in results" in str(result)
    assert all(0 < error < 1e-4 for error in result.errors["gradients"].values())


def test_a_model_may_hold_an_expanded_buffer():
    model = torch.nn.Linear(4, 4)
    model.register_buffer("ones", torch.ones(1).expand(4))
    result = fusedops.compare(model, lambda each: each(each.ones), rounds=1)
    assert result.differences == {"results": 0.0}


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_model_may_hold_tensors_that_deepcopy_refuses():
    model = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)
    model.register_buffer("edges", torch.eye(4).to_sparse_csr())
    result = fusedops.compare(model, lambda each: each(each.edges @ torch.ones(4, 4)).sum().backward(), rounds=1)
    assert result.differences == {"gradients": 0.0}

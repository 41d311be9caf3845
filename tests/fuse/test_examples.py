"""Each op of examples/fuse against its own function, and against torch's or its authors' where there is one."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F

import fusedops
from benchmarks.fuse import EXAMPLES, example, function_of, inputs_for, resident_peak, train_once
from benchmarks.harness.memory import MIB
from tests.contract.checks import threads
from tests.fuse.comparing import compare, transposed
from tests.sdk.libraries import ROOT

SMALL = {"R": 3, "C": 19, "T": 7, "D": 3, "N": 4, "V": 21, "I": 9, "J": 35, "E": 5, "B": 2, "H": 6, "K": 5}
LARGE = {"R": 67, "C": 515, "T": 45, "D": 37, "N": 9, "V": 130, "I": 301, "J": 270, "E": 18, "B": 7, "H": 70, "K": 33}


def doubles(name, sizes=SMALL):
    return [x.double() for x in inputs_for(name, sizes).values()]


def test_every_example_is_listed():
    assert {path.stem for path in (ROOT / "examples" / "fuse").glob("*.py")} == {*EXAMPLES, "mamba"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_values_and_gradients(name):
    op = example(name)
    small, large = doubles(name), doubles(name, LARGE)
    if name == "gaussian":  # or far apart, in this many dimensions
        large[:2] = large[0] / 6, large[1] / 6
    # Where two values nearly tie for a largest, rounding decides which one gets the gradient.
    needs = [name != "chamfer"] * len(small)
    compare(op, doubles(name, dict.fromkeys(SMALL, 1)))
    compare(op, small, layout=transposed)
    compare(op, small, torch.bfloat16, needs)
    for only in range(len(small)):
        compare(op, small, needs=[index == only for index in range(len(small))])
    with threads(3):
        compare(op, large)
        compare(op, large, torch.float32, needs)


@pytest.mark.parametrize("name", list(EXAMPLES)[:8])
def test_it_is_short(name):
    assert len([line for line in inspect.getsourcelines(function_of(example(name)))[0] if line.strip()]) < 15


def test_layer_norm_is_torchs():
    x, weight, bias = doubles("layer_norm")
    torch.testing.assert_close(example("layer_norm")(x, weight, bias), F.layer_norm(x, weight.shape, weight, bias))


def test_kl_divergence_is_torchs():
    student, teacher = doubles("kl_divergence")
    expected = F.kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction="none").sum(-1)
    torch.testing.assert_close(example("kl_divergence")(student, teacher), expected)


@pytest.mark.parametrize("gamma", [0.0, 1.0, 2.0, 2.5, 3.0])
def test_the_focal_loss_takes_any_power(gamma):
    compare(example("focal_loss"), doubles("focal_loss", {"R": 37}), gamma=gamma)


def test_the_lstm_is_torchs():
    x, h0, c0, w_ih, w_hh, bias = doubles("lstm")
    weights = {"weight_ih_l0": w_ih, "weight_hh_l0": w_hh, "bias_ih_l0": bias, "bias_hh_l0": 0 * bias}
    layer = torch.nn.LSTM(SMALL["D"], SMALL["H"])
    outputs, (h, c) = torch.func.functional_call(layer, weights, (x, (h0[None], c0[None])))
    torch.testing.assert_close(example("lstm")(x, h0, c0, w_ih, w_hh, bias), (outputs, h[0], c[0]))


def test_the_crf_sums_over_every_sequence_of_tags():
    emissions, transitions, start = doubles("crf", {"T": 3, "B": 2, "K": 4})
    a, b, c = torch.cartesian_prod(*[torch.arange(4)] * 3).T
    scores = start[a] + emissions[0][:, a] + transitions[a, b] + emissions[1][:, b] + transitions[b, c]
    torch.testing.assert_close(
        example("crf")(emissions, transitions, start), (scores + emissions[2][:, c]).logsumexp(1)
    )


def test_wkv_is_a_weighted_mean_of_the_past():
    decay, bonus, k, v = doubles("wkv")
    age = (torch.arange(SMALL["T"])[:, None] - torch.arange(SMALL["T"]))[..., None]
    offsets = torch.where(age == 0, bonus, -(age - 1) * decay.exp()).masked_fill(age < 0, -torch.inf)
    expected = ((offsets + k[:, None]).softmax(2) * v[:, None]).sum(2)
    torch.testing.assert_close(example("wkv")(decay, bonus, k, v), expected)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gaussian", {"I": 8192, "J": 8192, "D": 3, "E": 4}),
        ("sinkhorn", {"I": 8192, "J": 8192, "D": 3}),
        ("chamfer", {"B": 1, "I": 8192, "J": 8192, "D": 3}),
        ("delta_rule", {"T": 1024, "B": 1, "K": 256, "V": 256}),
        ("crf", {"T": 257, "B": 4, "K": 256}),
    ],
)
def test_no_tensor_over_all_pairs_or_states_is_in_memory(name, sizes):
    """Each would take 256 MiB."""
    with threads(2):
        train_once(name, **dict.fromkeys(sizes, 2))
        assert resident_peak(lambda: train_once(name, **sizes)) < 96 * MIB


@pytest.mark.filterwarnings("ignore:.*declined the call")  # as it does for generation
def test_mamba_trains_to_stocks_gradients():
    transformers = pytest.importorskip("transformers")
    from examples.fuse import mamba

    config = transformers.MambaConfig(vocab_size=50, hidden_size=24, num_hidden_layers=2)
    stock = transformers.MambaForCausalLM(config).train()
    patched = copy.deepcopy(stock)
    fusedops.patch(patched)
    tokens = torch.randint(50, (3, 21))
    mask = (torch.arange(21) >= torch.tensor([[0], [4], [9]])).long()
    with torch.profiler.profile() as profile:
        for model in (stock, patched):
            model(tokens, attention_mask=mask, labels=tokens).loss.backward()
    assert any(f"{mamba.selective_scan.meta.name}_grad" in event.name for event in profile.events())
    for ours, theirs in zip(patched.parameters(), stock.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() < 1e-3 * theirs.grad.norm()
    generated = [model.eval().generate(tokens[:1], max_new_tokens=2, do_sample=False) for model in (stock, patched)]
    assert generated[0].shape == generated[1].shape == (1, 23)

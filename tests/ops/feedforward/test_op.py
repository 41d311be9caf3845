"""What the contract suite leaves to this operator: dropout, its options, and sizes past the products' blocks."""

import pytest
import torch

from fusedops import fused_feedforward
from fusedops.ops import _dropout
from tests.contract.case import convert
from tests.contract.checks import (
    assert_as_accurate_as_torch,
    assert_identical,
    assert_same,
    results,
    threads,
    with_seeds,
)
from tests.ops.feedforward.cases import ACTIVATIONS, CASES

(CASE,) = CASES
BARE = {"layer_norm": False, "add_residual": False}


def through_identities(x, **options):
    identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    return fused_feedforward(x, identity, identity, **BARE | {"dropout1_rate": 0.0, "dropout2_rate": 0.0} | options)


def test_philox_gives_the_published_answer():
    """The third known-answer vector of Random123's Philox4x32-10."""
    counter = tuple(torch.tensor(word) for word in (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344))
    words = _dropout.philox(counter, torch.tensor(0x299F31D0_A4093822))
    assert [int(word) for word in words] == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


def seeded_results(arguments):
    torch.manual_seed(3)
    return results(fused_feedforward, arguments)


def assert_kernels_match_formula(arguments, monkeypatch):
    got = seeded_results(arguments), with_seeds()(seeded_results)(arguments)
    monkeypatch.setattr("fusedops.runtime.calling.formula.formula_devices", ("cpu", "cuda"))
    assert_same(got, (seeded_results(arguments), with_seeds()(seeded_results)(arguments)))


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
@pytest.mark.parametrize("variant", CASE.variants)
def test_kernels_draw_the_formulas_masks(variant, mode, device, monkeypatch):
    arguments = CASE.arguments(device, batch=3, length=13, width=37, hidden=141, **CASE.variants[variant])
    assert_kernels_match_formula(arguments | CASE.dropout | {"mode": mode}, monkeypatch)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("thread_count", [1, 3])
def test_masks_and_gradients_carry_across_chunks_of_rows(thread_count, device, monkeypatch):
    arguments = CASE.arguments(device, batch=1, length=1100, width=9, hidden=1030) | CASE.dropout
    with threads(thread_count):
        assert_kernels_match_formula(arguments, monkeypatch)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("thread_count", [2, 3, 64])
@pytest.mark.parametrize("variant", CASE.variants)
def test_masks_and_gradients_when_threads_split_the_hidden_units(variant, thread_count, device, monkeypatch):
    arguments = CASE.arguments(device, batch=1, length=11, width=130, hidden=777, **CASE.variants[variant])
    with threads(thread_count):
        assert_kernels_match_formula(arguments | CASE.dropout, monkeypatch)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("linear_layout", [False, True])
@pytest.mark.parametrize(
    ("rows", "width", "hidden"),
    [(45, 790, 1300), (2400, 20, 70), (17, 810, 203), (51, 33, 1601), (3, 270, 333), (400, 150, 2)],
)
def test_products_of_several_blocks(rows, width, hidden, linear_layout, dtype, device):
    sizes = {"batch": 1, "length": rows, "width": width, "hidden": hidden, "linear_layout": linear_layout}
    assert_as_accurate_as_torch(CASE, CASE.arguments(device, dtype, **sizes))


@pytest.mark.parametrize(("first", "second"), [(0.3, 0.0), (0.0, 0.3), (1.0, 0.3), (0.3, 1.0)])
def test_a_dropout_that_draws_nothing_leaves_the_other_torchs_mask(first, second):
    arguments, case = CASE.arguments(width=7, dropout1_rate=first, dropout2_rate=second), CASE.seeded()
    got, expected = ((results(each, arguments), torch.get_rng_state()) for each in (case.function, case.reference))
    assert_same(got, expected)


@with_seeds()
def test_the_two_masks_are_independent_and_keep_their_share(device):
    out = through_identities(torch.ones(300, 64, device=device), dropout1_rate=0.25, dropout2_rate=0.25)
    torch.testing.assert_close(out.unique().cpu(), torch.tensor([0, 1 / 0.75**2]))
    kept = (out > 0).float()
    assert kept.mean().item() == pytest.approx(0.75**2, abs=0.015)
    assert kept.mean(0).std() < 0.04 and kept.mean(1).std() < 0.08


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
@pytest.mark.parametrize("rate", ["dropout1_rate", "dropout2_rate"])
def test_rate_of_one_gives_zeros(rate, mode, device):
    arguments = CASE.arguments(device, biases=False, **BARE) | {rate: 1, "mode": mode}
    for name, value in results(fused_feedforward, arguments).items():
        assert not value.any(), name


@pytest.mark.parametrize(("mode", "factor"), [("upscale_in_train", 1.0), ("downscale_in_infer", 0.75 * 0.5)])
def test_evaluation_scales_by_the_mode(mode, factor):
    x = torch.rand(3, 16, dtype=torch.float64)
    assert_same(through_identities(x, dropout1_rate=0.25, dropout2_rate=0.5, training=False, mode=mode), x * factor)


@pytest.mark.parametrize(
    ("rate", "error"),
    [("0.1", TypeError), (None, TypeError), (-0.1, ValueError), (1.5, ValueError), (torch.nan, ValueError)],
)
def test_wrong_rates(rate, error):
    with pytest.raises(error, match="`dropout2_rate` must be"):
        through_identities(torch.ones(4), dropout2_rate=rate)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_activations_over_their_whole_range(activation, dtype, device):
    far = torch.logspace(-12, 12, 400)
    x = torch.cat([torch.linspace(-12, 12, 2399), far, -far, torch.zeros(1)]).view(-1, 80).to(device, dtype)

    def value_and_slope(function, x):
        out = function(x.requires_grad_())
        return out, *torch.autograd.grad(out.sum(), x)

    got = value_and_slope(lambda x: through_identities(x, activation=activation), x)
    exact = value_and_slope(ACTIVATIONS[activation], x.detach().double())
    # Near saturation, gelu_tanh's slope multiplies the rounding of its gate by about 60, in torch's formula too.
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(got, exact, atol=64 * eps, rtol=8 * eps, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 70])
def test_a_unit_that_its_bias_leaves_barely_on_has_a_gradient(rows, dtype, device):
    """Rounded before its bias, the product 1 + tiny would be 1, and the unit would seem off."""
    tiny = torch.finfo(dtype).eps / 4
    arguments = {
        "x": torch.tensor([1, tiny]).repeat(rows, 1),
        "linear1_weight": torch.ones(2, 1),
        "linear2_weight": torch.ones(1, 2),
        "linear1_bias": -torch.ones(1),
    }
    arguments = convert(arguments, device, dtype)
    out = fused_feedforward(**arguments, training=False, **BARE)
    out.sum().backward()
    assert out.tolist() == [[tiny, tiny]] * rows
    assert {name: value.grad.tolist() for name, value in arguments.items()} == {
        "x": [[2, 2]] * rows,
        "linear1_weight": [[2 * rows], [2 * rows * tiny]],
        "linear2_weight": [[rows * tiny] * 2],
        "linear1_bias": [2 * rows],
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_backward_pass_rebuilds_the_very_activations(activation, dtype, device):
    """Beside identities, the output is the forward pass's hidden layer and the second weight's gradient the other's."""
    arguments = CASE.arguments(device, dtype, batch=1, length=40, width=40, hidden=40, activation=activation, **BARE)
    identity = torch.eye(40, dtype=dtype, device=device)
    arguments |= {"linear2_weight": identity.clone().requires_grad_(), "linear2_bias": None}
    out = fused_feedforward(**arguments)
    out.backward(identity[None])
    assert_identical(arguments["linear2_weight"].grad.T, out[0])
    with torch.no_grad():
        assert_identical(fused_feedforward(**arguments), out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 70])
def test_second_product_is_rounded_after_its_bias(rows, dtype, device):
    tiny = torch.finfo(dtype).eps / 4
    tensors = (torch.tensor([1, tiny]).repeat(rows, 1), torch.eye(2), torch.ones(2, 2), torch.zeros(2), -torch.ones(2))
    out = fused_feedforward(*(tensor.to(device, dtype) for tensor in tensors), training=False, **BARE)
    assert out.tolist() == [[tiny, tiny]] * rows


def post_norm_of_block(x, shift, scale):
    zeros = x.new_zeros(x.shape[-1], 1)
    return fused_feedforward(x, zeros, zeros.T, linear2_bias=shift, ln2_scale=scale, training=False)


def post_norm_of_shards(x, shift, scale):
    return torch.ops.fusedops.dropout_add_norm(torch.zeros_like(x), shift, x, scale, ln=True)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("post_norm", [post_norm_of_block, post_norm_of_shards])
def test_both_passes_normalise_the_same_sum(post_norm, dtype, device):
    """Beside a large residual the sum loses digits. For one row, the scale's gradient is the backward's normal row."""
    x = (torch.randn(1, 40) + 1 / torch.finfo(dtype).eps).to(device, dtype)
    shift = torch.randn(40).to(device, dtype)
    scale = torch.ones_like(shift, requires_grad=True)
    out = post_norm(x, shift, scale)
    out.sum().backward()
    assert_identical(scale.grad, out[0])
    with torch.no_grad():
        assert_identical(post_norm(x, shift, scale), out)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variant", CASE.variants)
def test_relu_gradients_of_a_whole_layer(variant, dtype, device):
    """Among this many units, some always lie within a rounding of the kink."""
    options = CASE.variants[variant] | {"activation": "relu", "biases": True}
    assert_as_accurate_as_torch(
        CASE, CASE.arguments(device, dtype, batch=1, length=96, width=64, hidden=256, **options)
    )


@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 1, 3, 2, 8)])
def test_any_rank(shape):
    arguments = CASE.arguments() | {"x": torch.randn(shape, dtype=torch.float64, requires_grad=True)}
    assert_same(results(fused_feedforward, arguments), results(CASE.reference, arguments))


def test_the_norm_that_does_not_run_is_ignored():
    arguments = CASE.arguments()
    unused = torch.full((3,), torch.nan, requires_grad=True)
    out = fused_feedforward(**arguments, ln1_scale=unused, ln1_bias=unused)
    out.sum().backward()
    assert_identical(out, fused_feedforward(**arguments))
    assert unused.grad is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("norm", ["ln1", "ln2"])
def test_float32_norm_beside_half_inputs(norm, dtype, device):
    arguments = CASE.arguments(device, dtype, length=9, width=40, pre_layer_norm=norm == "ln1")
    names = [f"{norm}_scale", f"{norm}_bias"]
    arguments |= convert({name: arguments[name] for name in names}, dtype=torch.float32)
    got = results(fused_feedforward, arguments)
    exact = results(CASE.reference, convert(arguments, dtype=torch.float64))
    assert [got[name].dtype for name in ("out", *names)] == [dtype, torch.float32, torch.float32]
    for name, value in exact.items():
        assert (got[name] - value).norm() < 2 * torch.finfo(dtype).eps * value.norm(), name


def test_keeps_only_the_masks_bits_the_first_product_and_the_norms_input():
    arguments = CASE.arguments(batch=4, length=25, width=16, hidden=64) | CASE.dropout
    given = {value.data_ptr() for value in arguments.values() if torch.is_tensor(value)}
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        fused_feedforward(**arguments)
    assert sorted(tensor.numel() for tensor in kept if tensor.data_ptr() not in given) == [
        100 * (64 + 16) / 8,
        100 * 16,
        100 * 64,
    ]

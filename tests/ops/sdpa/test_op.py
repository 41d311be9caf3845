import contextlib
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings

from benchmarks.harness.memory import peak_bytes, saved_bytes
from fusedops.nn.functional import scaled_dot_product_attention as attention
from fusedops.ops._dropout import draw_seeds, keep_mask
from fusedops.ops.sdpa import formula
from tests.contract.case import floats
from tests.contract.checks import (
    DTYPES,
    assert_as_accurate_as_torch,
    assert_identical,
    assert_same,
    results,
    threads,
    with_seeds,
)
from tests.op_calls import RecordCalls
from tests.ops.sdpa.cases import CASE, SIZES
from tests.ops.torch_samples import op_info

pytestmark = pytest.mark.cpu_kernels

CPU = torch.device("cpu")


def with_our_mask(query, key, value, dropout_p, **options):
    """torch's own weights, found by attending to the identity, under the mask that the next seed gives."""
    identity = torch.eye(key.shape[-2], dtype=query.dtype).expand(*key.shape[:-1], -1)
    weights = F.scaled_dot_product_attention(query, key, identity, **options)
    weights = weights * keep_mask(weights.shape, dropout_p, draw_seeds(1, CPU)[0]) / (1 - dropout_p)
    return weights @ value.repeat_interleave(query.shape[-3] // key.shape[-3], -3)


def assert_matches_with_dropout(arguments):
    for context, reference in ((contextlib.nullcontext, F.scaled_dot_product_attention), (with_seeds, with_our_mask)):
        torch.manual_seed(1)
        with context():
            got = results(attention, arguments), torch.get_rng_state()
        torch.manual_seed(1)
        assert_same(got, (results(reference, arguments), torch.get_rng_state()))


def test_torchs_samples():
    kernel_calls = 0
    for sample in op_info("scaled_dot_product_attention").sample_inputs("cpu", torch.float64, requires_grad=True):
        arguments = dict(zip(("query", "key", "value"), (sample.input, *sample.args), strict=True)) | sample.kwargs
        with RecordCalls() as record:
            without = arguments | {"dropout_p": 0.0}
            assert_same(results(attention, without), results(F.scaled_dot_product_attention, without))
        kernel_calls += record.count("sdpa")
        if record.calls and arguments.get("dropout_p"):
            assert_matches_with_dropout(arguments)
    assert kernel_calls >= 10


def test_dropout_at_sizes_across_tile_boundaries(device):
    @settings(max_examples=25)
    @given(SIZES)
    def check(sizes):
        assert_matches_with_dropout(CASE.arguments(dropout_p=0.3, **sizes))

    check()


@pytest.mark.parametrize("mask", ["causal", "window", "bias"])
@pytest.mark.parametrize(
    "sizes",
    [{"length": 150, "keys": 140, "group": 3}, {"length": 70, "keys": 4500, "width": 40, "value_width": 24}],
    ids=["heads_in_parts", "keys_in_spans"],
)
def test_any_thread_count(sizes, mask, device):
    arguments = CASE.arguments(batch=1, mask=mask, dropout_p=0.2, **sizes)
    for count in (3, 64):
        with threads(count):
            assert_matches_with_dropout(arguments)


@pytest.mark.parametrize("width", [4, 20])
@pytest.mark.parametrize("mask", ["causal", "padding"])
def test_threads_cut_grouped_heads_anywhere(mask, width, device):
    arguments = CASE.arguments(batch=2, key_heads=2, group=3, length=150, width=width, mask=mask)
    expected = results(CASE.reference, arguments)
    for count in (2, 5, 7, 16, 64):
        with threads(count):
            assert_same(results(attention, arguments), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask", [None, "padding", "window", "bias"])
@pytest.mark.parametrize(("length", "width"), [(1, 64), (3, 21)])
def test_few_queries_against_a_long_cache(length, width, mask, dtype, device):
    arguments = CASE.arguments(
        CPU, DTYPES[dtype], length=length, keys=1501, width=width, group=3, mask=mask, views=True
    )
    exact = CASE.reference(**arguments | {name: value.double() for name, value in floats(arguments).items()})
    allowed = 2 * (CASE.reference(**arguments) - exact).abs().max() + 16 * torch.finfo(DTYPES[dtype]).eps * exact.std()
    allowed = allowed.clamp(min=1e-10)  # in float64 the reference is the exact result, and has no error to go by
    for count in (1, 7, 64):
        with threads(count), torch.no_grad():
            assert (attention(**arguments) - exact).abs().max() <= allowed


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("length", [2, 40])
def test_a_query_that_sees_no_key_attends_to_nothing(length, training, device):
    arguments = CASE.arguments(length=length, keys=300, mask="window")
    arguments["attn_mask"][1] = False
    with torch.set_grad_enabled(training):
        assert not attention(**arguments)[..., 1, :].any()
    assert_as_accurate_as_torch(CASE, arguments)


@pytest.mark.parametrize("length", [1, 64])
@pytest.mark.parametrize("mask", ["keys", "pairs", "additive", "causal"])
def test_hidden_tiles_are_not_read(mask, length, device):
    """A NaN times a weight of zero would reach the result."""
    arguments = CASE.arguments(length=length, keys=600)
    seen = (torch.arange(600) >= 128) & (torch.arange(600) < 192) if mask != "causal" else torch.arange(600) < 64
    arguments |= {
        "keys": {"attn_mask": seen[None]},
        "pairs": {"attn_mask": seen.repeat(length, 1)},
        "additive": {"attn_mask": torch.where(seen, 0.0, -math.inf).double().repeat(length, 1)},
        "causal": {"is_causal": True},
    }[mask]
    expected = results(CASE.reference, arguments)
    arguments["value"].detach()[..., ~seen, :] = torch.nan
    assert_same(results(attention, arguments), expected)
    with torch.no_grad():
        assert_same(attention(**arguments), expected["out"])


@pytest.mark.parametrize("spoiler", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [2, 24])
@pytest.mark.parametrize("first_spoiled", [1, 21, 257, 299])
def test_a_later_key_never_reaches_a_causal_query(first_spoiled, width, dtype, spoiler, device):
    query, key, value = torch.randn(3, 1, 2, 300, width, dtype=DTYPES[dtype])
    spoiled = key.clone()
    spoiled[..., first_spoiled:, 0] = spoiler
    for function in (functools.partial(attention, is_causal=True), functools.partial(formula.sdpa, causal=True)):
        got, clean = (function(query, keys, value)[..., :first_spoiled, :] for keys in (spoiled, key))
        assert_identical(got, clean)


def test_a_later_nan_value_goes_no_further_than_in_torch(device):
    query, key, value = torch.randn(3, 1, 1, 600, 16)
    value[..., 512, :] = math.nan
    is_clean = F.scaled_dot_product_attention(query, key, value, is_causal=True).isfinite()
    assert is_clean.any()
    for count in range(1, 9):
        with threads(count):
            assert attention(query, key, value, is_causal=True)[is_clean].isfinite().all()


@pytest.mark.parametrize("spoiler", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["query", "key", "value", "attn_mask"])
@pytest.mark.parametrize("rate", [0.0, 0.2])
@pytest.mark.parametrize(("length", "width"), [(3, 3), (37, 1), (37, 7), (37, 21)])
def test_a_nan_stays_in_its_head(length, width, rate, name, spoiler, device):
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        arguments = CASE.arguments(CPU, dtype, batch=1, key_heads=3, length=length, width=width, dropout_p=rate)
        arguments["attn_mask"] = torch.randn(1, 3, length, length + 1, dtype=dtype, requires_grad=True)
        arguments[name].detach()[0, 0, -1, -1] = spoiler
        with torch.no_grad():
            inferred = attention(**arguments)
        for result in (inferred, *results(attention, arguments).values()):
            assert result[:, 1:].isfinite().all()


@pytest.mark.parametrize("lower", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [2, 40])
def test_autocast_rounds_the_mask(length, lower, device):
    arguments = CASE.arguments(CPU, torch.float32, length=length, mask="bias")
    arguments["attn_mask"].detach()[:, 1] = torch.finfo(torch.float32).min
    with torch.autocast("cpu", lower), RecordCalls() as record:
        got, expected = results(attention, arguments), results(F.scaled_dot_product_attention, arguments)
    assert record.count("sdpa") == 1
    assert not got["out"][:, :, 1].any()
    torch.testing.assert_close(got, expected, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("shape", [(3, 4), (1, 4), (3, 1), (2, 1, 1, 4), (2, 3, 4), (2, 2, 3, 4)], ids=str)
def test_a_mask_gets_its_gradient(shape, device):
    mask = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert_matches_with_dropout(CASE.arguments(dropout_p=0.2) | {"attn_mask": mask})


def test_a_mask_over_whole_vectors_of_keys_gets_its_gradient(device):
    assert_matches_with_dropout(CASE.arguments(dropout_p=0.2, length=37, keys=272, mask="bias"))


@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 3, 2), (2, 1, 3, 2)], ids=str)
def test_any_number_of_dimensions(leading):
    def reversed_axes(*shape):
        return torch.randn(shape[::-1], dtype=torch.float64).permute(*range(len(shape))[::-1]).requires_grad_()

    arguments = {"query": reversed_axes(*leading, 5, 6), "key": reversed_axes(*leading, 7, 6)}
    arguments |= {"value": reversed_axes(*leading, 7, 4), "attn_mask": reversed_axes(*leading[1:], 5, 7)}
    with RecordCalls() as record:
        assert_same(results(attention, arguments), results(F.scaled_dot_product_attention, arguments))
    assert record.count("sdpa") == 1
    torch.manual_seed(1)
    got = results(attention, arguments | {"dropout_p": 0.3})
    torch.manual_seed(1)
    assert_same(got, results(F.scaled_dot_product_attention, arguments | {"dropout_p": 0.3}))


def test_one_head_of_keys_broadcasts_under_dropout():
    assert_matches_with_dropout(CASE.arguments(key_heads=1, group=3, enable_gqa=False, dropout_p=0.3))


def test_a_rate_of_1_drops_everything():
    assert not any(value.any() for value in results(attention, CASE.arguments(dropout_p=1.0)).values())


@pytest.mark.parametrize("views", [False, True])
def test_results_are_laid_out_like_the_inputs(views):
    arguments = CASE.arguments(views=views)
    got = results(attention, arguments)
    assert got.pop("out").stride() == arguments["query"].stride()
    assert all(grad.stride() == arguments[name].stride() for name, grad in got.items())


def test_the_weights_are_never_in_memory_and_the_mask_only_as_bits():
    arguments = CASE.arguments(CPU, torch.float32, batch=1, length=1024, mask="padding", dropout_p=0.1)
    queries = 2 * 1024
    assert peak_bytes(lambda: results(attention, arguments), CPU) < queries * 1024 / 2
    inputs = [value for value in arguments.values() if torch.is_tensor(value)]
    assert saved_bytes(lambda: attention(**arguments), inputs) == queries * 2 * 4 + queries * 1025 / 8


def test_forms_without_a_kernel_are_torchs():
    arguments = CASE.arguments()
    forms = [{"key": arguments["key"][:1]}, {"value": arguments["value"][:, :1]}]
    with RecordCalls() as record:
        for form in forms:
            assert_identical(attention(**arguments | form), F.scaled_dot_product_attention(**arguments | form))
    assert not record.calls


def test_a_mask_beside_is_causal_is_torchs():
    arguments = CASE.arguments() | {"attn_mask": torch.ones(3, 4) > 0, "is_causal": True}
    if torch.__version__ >= "2.14":
        with pytest.raises(RuntimeError, match="attn_mask should not be set"):
            attention(**arguments)
    else:
        with RecordCalls() as record:
            assert_identical(attention(**arguments), F.scaled_dot_product_attention(**arguments))
        assert not record.calls

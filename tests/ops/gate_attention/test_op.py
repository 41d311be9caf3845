"""What is particular to gated attention. tests/contract has the golden files and what all operators promise."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.harness.memory import peak_bytes, saved_bytes
from fusedops import fused_gate_attention
from fusedops.ops.gate_attention import gate_attention
from fusedops.ops.gate_attention.formula import gate_attention as formula
from tests.contract.case import convert, floats
from tests.contract.checks import DTYPES, assert_as_accurate_as_torch, assert_identical, assert_same, results, threads
from tests.op_calls import RecordCalls
from tests.ops.gate_attention.cases import CASES, reference

(CASE,) = CASES


def assert_matches_reference(arguments):
    assert_same(results(fused_gate_attention, arguments), results(reference, arguments))


def linear_arguments(leading, queries, keys, heads, head_width, device, self_attention=False):
    """For the entry point of the layers, with a bias on every projection and an output narrower than the input."""
    channels, key_width = heads * head_width, 6 if self_attention else 5
    shapes = {"query": (*leading, queries, 6), "key": (*leading, keys, key_width), "out_weight": (4, channels)}
    for name, width in {"query": 6, "gate": 6, "key": key_width, "value": key_width}.items():
        shapes |= {f"{name}_weight": (channels, width), f"{name}_bias": (channels,)}
    tensors = {name: torch.randn(shape, dtype=torch.float64) / 2 for name, shape in (shapes | {"out_bias": 4}).items()}
    return convert(tensors | {"num_heads": heads} | ({"key": None} if self_attention else {}), device)


def with_biases(function):
    """Takes the score biases as keywords bias0, bias1, ..., so that `results` differentiates them."""

    def call(**arguments):
        biases = [arguments.pop(name) for name in list(arguments) if name.startswith("bias")]
        return function(**arguments, score_biases=biases)

    return call


def assert_matches_formula(arguments, biases):
    arguments = arguments | {f"bias{index}": bias for index, bias in enumerate(biases)}
    assert_same(results(with_biases(gate_attention), arguments), results(with_biases(formula), arguments))


def random_bias(shape, device, dtype=torch.float64):
    return torch.randn(shape).to(device, dtype).requires_grad_()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("head_width", "keys"), [(4, 200), (8, 200), (24, 200), (33, 301), (64, 200), (72, 200)])
def test_several_blocks_each_way(head_width, keys, dtype, device):
    sizes = {"batch": 2, "length": 70, "keys": keys, "heads": 1, "head_width": head_width}
    assert_as_accurate_as_torch(CASE, CASE.arguments(device, DTYPES[dtype], **sizes))


@pytest.mark.parametrize("thread_count", [1, 5])
def test_every_way_to_broadcast_a_bias(thread_count, device):
    scores = (2, 2, 2, 35, 37)
    arguments = linear_arguments(scores[:2], 35, 37, heads=2, head_width=3, device=device)
    shapes = list(itertools.product(*((1, size) for size in scores)))
    with threads(thread_count):
        for group in range(2):
            assert_matches_formula(arguments, [random_bias(shape, device) for shape in shapes[group::2]])


@pytest.mark.parametrize("head_width", [1, 9])
@pytest.mark.parametrize("thread_count", [1, 5])
def test_one_bias_over_whole_vectors_of_keys(thread_count, head_width, device):
    """Its gradient is then added as the scores' is formed."""
    arguments = linear_arguments((2,), 37, 272, heads=2, head_width=head_width, device=device)
    with threads(thread_count):
        for shape in [(2, 37, 272), (2, 1, 1, 272), (37, 1)]:
            assert_matches_formula(arguments, [random_bias(shape, device)])


def test_biases_of_any_rank_and_layout(device):
    @settings(max_examples=25)
    @given(st.data())
    def check(data):
        leading = data.draw(st.lists(st.integers(1, 2), max_size=3))
        queries, keys = (data.draw(st.sampled_from([1, 4, 16, 33])) for _ in range(2))
        heads, self_attention = data.draw(st.integers(1, 3)), data.draw(st.booleans())
        scores = (*leading, heads, queries, queries if self_attention else keys)
        biases = []
        for _ in range(data.draw(st.integers(1, 3))):
            shape = [data.draw(st.sampled_from([size, 1])) for size in scores[data.draw(st.integers(0, len(scores))) :]]
            order = data.draw(st.permutations(range(len(shape))))
            bias = torch.empty_permuted(shape, order, dtype=torch.float64, device=device).normal_()
            bias = bias.expand(scores) if data.draw(st.booleans()) else bias
            biases.append(bias > -1 if data.draw(st.integers(0, 3)) == 3 else bias.requires_grad_())
        with threads(data.draw(st.integers(1, 3))):
            assert_matches_formula(linear_arguments(leading, queries, keys, heads, 5, device, self_attention), biases)

    check()


@pytest.mark.parametrize(("dtype", "bias_dtype"), list(itertools.permutations(DTYPES, 2)))
def test_biases_keep_their_own_dtype(dtype, bias_dtype, device):
    arguments = CASE.arguments(device, DTYPES[dtype], length=20)
    for name in ("attn_mask", "nonbatched_bias"):
        arguments[name] = (arguments[name].detach().clamp(-8, 8) * 8).round().div(8).requires_grad_()
    expected = results(fused_gate_attention, arguments)
    for name in ("attn_mask", "nonbatched_bias"):
        arguments[name] = arguments[name].detach().to(DTYPES[bias_dtype]).requires_grad_()
    got = results(fused_gate_attention, arguments)
    assert got["nonbatched_bias"].dtype == got["attn_mask"].dtype == DTYPES[bias_dtype]
    slack = max(torch.finfo(DTYPES[name]).eps for name in (dtype, bias_dtype))
    torch.testing.assert_close(got, expected, rtol=slack, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_row_hidden_by_a_finite_mask_matches_torch(dtype, device):
    """Below float64 the mask swallows the scores, and attention is uniform. A log-sum-exp would lose its 1 / K."""
    arguments = CASE.arguments(device, DTYPES[dtype], length=70)
    arguments["attn_mask"].detach()[0] = -1e9
    got, expected = results(fused_gate_attention, arguments), results(reference, arguments)
    tolerance = {"float64": 1e-6, "float32": 1e-5, "bfloat16": 3e-2}[dtype]  # 1e9 leaves float64 seven digits
    for name, value in expected.items():
        assert (got[name] - value).abs().max() <= tolerance * value.abs().max(), name


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_hidden_rows_and_hidden_leading_blocks(boolean, dtype, device):
    arguments = CASE.arguments(device, DTYPES[dtype], batch=1, length=5, keys=550)
    keep = torch.ones(5, 555, dtype=torch.bool, device=device)
    keep[0] = False
    keep[1, :530] = False
    keep[2, 1:] = False
    keep[3, 100:520] = False
    arguments["attn_mask"] = keep if boolean else keep.to(DTYPES[dtype]).log().requires_grad_()
    got = results(fused_gate_attention, arguments)
    assert all(value.isfinite().all() for value in got.values())
    assert_identical(got["out"][0, 0], arguments["out_linear_bias"].detach())
    assert not got["query"][0, 0].any()
    assert_as_accurate_as_torch(CASE, arguments)


def assert_no_gradient_leaks_when_saturated(arguments):
    arguments["nonbatched_bias"].detach().diagonal(dim1=-2, dim2=-1).fill_(500)
    got = results(fused_gate_attention, arguments)
    assert got["value_weight"].any()
    assert not any(got[name].any() for name in ("query_weight", "key_weight", "nonbatched_bias"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_gradient_leaks_through_a_saturated_softmax(dtype, device):
    assert_no_gradient_leaks_when_saturated(CASE.arguments(device, DTYPES[dtype], length=70, keys=0, mask=None))


@pytest.mark.cpu_kernels
def test_no_gradient_leaks_when_a_team_splits_the_keys(device):
    with threads(16):
        assert_no_gradient_leaks_when_saturated(CASE.arguments(device, torch.float32, length=700, keys=0, mask=None))


def test_no_keys_means_no_attention(device):
    arguments = CASE.arguments(device, keys=-3)
    assert_identical(fused_gate_attention(**arguments), arguments["out_linear_bias"].expand(2, 3, 8))
    assert_matches_reference(arguments)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("thread_count", [2, 7, 64])
def test_one_long_head_is_shared_among_threads(thread_count, device):
    arguments = CASE.arguments(device, batch=1, length=300, heads=1, head_width=16)
    with threads(thread_count):
        assert_matches_reference(arguments)
        assert_identical(results(fused_gate_attention, arguments), results(fused_gate_attention, arguments))


# With these many keys and threads, the forward takes the keys in spans and the backward splits them within teams.
SPLIT_KEYS = {
    "one_team": (3, {"batch": 2, "length": 37, "keys": 2050, "heads": 1, "head_width": 90}),
    "teams_share_heads": (24, {"batch": 3, "length": 70, "keys": 1001, "heads": 2, "head_width": 40}),
    "narrow": (64, {"batch": 2, "length": 45, "keys": 4100, "heads": 2, "head_width": 2}),
    "ungated": (16, {"batch": 1, "length": 9, "keys": 2500, "head_width": 70, "gated": False, "mask": "boolean"}),
}


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize(("thread_count", "sizes"), SPLIT_KEYS.values(), ids=SPLIT_KEYS.keys())
def test_many_threads_split_the_keys(thread_count, sizes, dtype, device):
    arguments = CASE.arguments(device, DTYPES[dtype], **sizes)
    with threads(thread_count):
        assert_as_accurate_as_torch(CASE, arguments)
        assert_identical(results(fused_gate_attention, arguments), results(fused_gate_attention, arguments))


@pytest.mark.cpu_kernels
def test_sums_carry_across_spans_of_keys_for_several_groups_of_queries(device):
    arguments = CASE.arguments(device, batch=32, length=530, keys=-260, heads=1, head_width=40, mask="boolean")
    arguments["attn_mask"][0, ..., :260] = False
    arguments["attn_mask"][1] = False
    with threads(32), torch.no_grad():
        got = fused_gate_attention(**arguments)
    assert_same(got, reference(**arguments))


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("thread_count", [2, 12])
def test_every_broadcast_of_a_bias_across_teams_and_waves(thread_count, device):
    """Several shared gradients make the backward take the rows in waves."""
    scores = (3, 2, 200, 2100)
    arguments = linear_arguments(scores[:1], 200, 2100, heads=2, head_width=5, device=device)
    shapes = itertools.product(*((1, size) for size in scores))
    with threads(thread_count):
        assert_matches_formula(arguments, [random_bias(shape, device) for shape in shapes])


@pytest.mark.cpu_kernels
def test_each_gradient_alone_in_teams(device):
    arguments = linear_arguments((1,), 40, 3000, 1, 50, device) | {"bias0": random_bias((40, 3000), device)}
    with threads(8):
        assert_each_gradient_alone(arguments)


def chunked_arguments(device, dtype, heads):
    """On one thread or the emulator, the last chunk is ragged and chunks straddle the pair bias's first axis."""
    arguments = CASE.arguments(device, dtype, batch=33, length=32, width=4, heads=heads, head_width=32)
    for name in ("query", "attn_mask"):
        arguments[name] = arguments[name].detach().unflatten(0, (3, 11)).requires_grad_()
    return arguments | {"nonbatched_bias": random_bias((3, 1, 1, 32, 32), device, dtype)}


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(("dtype", "heads"), [("float64", 8), ("bfloat16", 32)])
def test_training_in_several_chunks(dtype, heads, device):
    with threads(1):
        assert_as_accurate_as_torch(CASE, chunked_arguments(device, DTYPES[dtype], heads))


def test_inference_in_several_chunks(device):
    arguments = chunked_arguments(device, torch.float64, heads=5)
    with threads(1), torch.no_grad():
        assert_same(fused_gate_attention(**arguments), reference(**arguments))


def assert_each_gradient_alone(arguments):
    expected = results(with_biases(formula), arguments)
    frozen = arguments | {name: value.detach() for name, value in floats(arguments).items()}
    for name in floats(arguments):
        got = results(with_biases(gate_attention), frozen | {name: arguments[name]})
        assert_same(got, {"out": expected["out"], name: expected[name]})


def test_each_gradient_alone(device):
    assert_each_gradient_alone(linear_arguments((2,), 5, 7, 2, 3, device) | {"bias0": random_bias((5, 7), device)})


def test_constant_mask_gets_no_gradient_beside_a_pair_bias():
    arguments = CASE.arguments()
    arguments["attn_mask"].requires_grad_(False)
    with RecordCalls() as record:
        results(fused_gate_attention, arguments)
    backward = record.calls[-1]
    *_, mask_grads, bias_grads = backward.op(*backward.args, **backward.kwargs)
    assert not any(grad.numel() for grad in mask_grads)
    assert [grad.shape for grad in bias_grads] == [arguments["nonbatched_bias"].shape]


def test_separate_weights_without_a_key_equal_merged_ones():
    arguments = CASE.arguments()
    names = ("query_weight", "key_weight", "value_weight")
    separate = dict(zip(names, arguments["qkv_weight"].permute(0, 3, 1, 2), strict=True))
    expected = fused_gate_attention(**arguments, key=arguments["query"], use_flash_attn=True)
    assert_same(fused_gate_attention(**arguments | separate | {"merge_qkv": False}), expected)


def test_memory_holds_no_attention_matrix_and_no_expanded_bias():
    rows, heads, length = 64, 4, 256
    arguments = CASE.arguments(dtype=torch.float32, batch=rows, length=length, width=4, heads=heads, head_width=4)
    permuted = arguments["nonbatched_bias"].detach().permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    arguments["nonbatched_bias"] = permuted.requires_grad_()
    arguments["attn_mask"] = arguments["attn_mask"].detach().expand(rows, heads, length, length)
    scores_bytes = 4 * rows * heads * length**2
    assert peak_bytes(lambda: results(fused_gate_attention, arguments), torch.device("cpu")) < scores_bytes / 4
    kept = saved_bytes(lambda: fused_gate_attention(**arguments), floats(arguments).values())
    assert kept == 4 * rows * heads * length * (5 * 4 + 2)  # q, k, v, gate and their result; max and sum


def test_inference_does_not_hold_all_projections():
    arguments = CASE.arguments(dtype=torch.float32, batch=512, length=32, width=4, heads=4, head_width=64)
    with torch.no_grad(), threads(2):
        peak = peak_bytes(lambda: fused_gate_attention(**arguments), torch.device("cpu"))
    assert peak < 4 * 512 * 32 * 4 * 64 / 2  # half of q alone


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_heads": 4}, "`num_heads` must be positive and divide the 6 rows of `query_weight`, got 4"),
        ({"num_heads": 0}, "`num_heads` must be positive"),
        ({"key": None}, r"`key_weight` must have the 6 columns of `query`, got \[6, 5\]"),
        ({"gate_weight": None}, "`gate_bias` must be None when `gate_weight` is"),
        ({"score_biases": [torch.zeros(3, 7)]}, r"must broadcast to the scores' shape \[2, 2, 5, 7\], got \[3, 7\]"),
        ({"score_biases": [torch.zeros(7, dtype=torch.uint8)]}, "must be bool, float64, .* got Byte"),
        ({"score_biases": [torch.zeros(7)] * 17}, "at most 16 masks and biases"),
    ],
)
def test_the_op_names_what_is_wrong(change, message):
    with pytest.raises(RuntimeError, match=f"gate_attention: .*{message}"):
        gate_attention(**linear_arguments((2,), 5, 7, 2, 3, "cpu") | change)


def test_limit_on_leading_dimensions():
    assert_matches_formula(
        linear_arguments((2, 1) * 8, 1, 2, 1, 1, "cpu"), [random_bias((2, 1, 1, 1, 1, 1, 1, 1, 2), "cpu")]
    )
    with pytest.raises(RuntimeError, match="at most 8 leading dimensions other than 1"):
        gate_attention(**linear_arguments((2,) * 9, 1, 2, 1, 1, "cpu"))


def test_key_needs_the_leading_sizes_of_query():
    arguments = CASE.arguments(keys=1)
    with pytest.raises(ValueError, match=r"key must have query's leading sizes \[2\], got \[1\]"):
        fused_gate_attention(**arguments | {"key": arguments["key"][:1]})


def test_infinite_score_spoils_only_its_own_query(device):
    arguments = CASE.arguments(device, torch.float32, length=20)
    arguments["nonbatched_bias"].detach()[0, 1, 7, 0] = math.inf
    spoiled = fused_gate_attention(**arguments).isnan().any(-1)
    assert spoiled.nonzero().tolist() == [[0, 7], [1, 7]]

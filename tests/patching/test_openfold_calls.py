"""The ways in which OpenFold calls its attention, on a patched class and on GateAttention."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fusedops
from tests.contract.checks import assert_same
from tests.nn.checks import assert_matches, never_unfused, patched_copy, randomized, results, sample
from tests.nn.test_gate_attention import C_HIDDEN, C_KV, C_Q, ONE_CALL, pair
from tests.op_calls import RecordCalls
from tests.patching import folding
from tests.patching.folding import named
from tests.patching.models import esmfold

pytestmark = never_unfused

SIZES = WIDTH, _, _, _, HEADS = 12, 12, 12, 4, 3
ROWS, LENGTH = 2, 6
MASK = torch.ones(ROWS, LENGTH, dtype=torch.float64).tril(3)


def as_layer(stock):
    layer = fusedops.nn.GateAttention(*SIZES, dtype=stock.linear_q.weight.dtype)
    layer.load_state_dict(stock.state_dict())
    return layer


both_kinds = pytest.mark.parametrize("ours", [patched_copy, as_layer])


@pytest.fixture
def stock():
    return randomized(folding.Attention(*SIZES))


def msa_inputs():
    m = sample(ROWS, LENGTH, WIDTH)
    return m, m, [1e9 * (MASK - 1)[:, None, None], sample(1, HEADS, LENGTH, LENGTH)]


@both_kinds
@pytest.mark.parametrize("flash_mask", [MASK, 1 - MASK, None])
def test_a_flash_mask_is_not_read_without_use_flash(stock, ours, flash_mask):
    flags = dict.fromkeys(["use_memory_efficient_kernel", "use_deepspeed_evo_attention", "use_lma", "use_flash"], False)
    assert_matches(ours(stock), stock, *msa_inputs(), calls={"gate_attention": 1}, flash_mask=flash_mask, **flags)


def test_the_layer_hides_the_keys_of_a_flash_mask_under_use_flash(stock):
    m = sample(ROWS, LENGTH, WIDTH)
    assert_matches(as_layer(stock), stock, m, m, calls={"gate_attention": 1}, use_flash=True, flash_mask=MASK)


def assert_as_accurate(got, unfused, exact):
    for ours, theirs, value in zip(*map(tree_leaves, (got, unfused, exact)), strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - value).norm() <= 2 * (theirs - value).norm()


def in_bfloat16(stock):
    """Inputs that bfloat16 holds, and the results for them in float64."""
    m = sample(ROWS, LENGTH, WIDTH).detach().bfloat16().requires_grad_()
    wide = m.detach().double().requires_grad_()
    exact = results(stock, wide, wide)
    return (m, m), [[x.clone() for x in part] for part in exact]


@both_kinds
def test_bfloat16_input_on_float32_weights_is_fused(stock, ours):
    inputs, exact = in_bfloat16(stock)
    with RecordCalls() as record:
        got = results(ours(stock.float()), *inputs)
    assert record.count("gate_attention") == 1 and got[0][0].dtype == torch.bfloat16
    assert_as_accurate(got, results(stock, *inputs), exact)


def test_the_layer_takes_bfloat16_input_with_its_children_called(stock):
    inputs, exact = in_bfloat16(stock)
    layer, seen = as_layer(stock.float()), []
    layer.linear_k.register_forward_hook(lambda _module, _inputs, out: seen.append(out.dtype))
    with pytest.warns(UserWarning, match="`linear_k` has hooks"):
        assert_as_accurate(results(layer, *inputs), results(stock, *inputs), exact)
    assert seen == [torch.bfloat16]


@both_kinds
@pytest.mark.parametrize("apply_scale", [False, True])
def test_chunked_logits_call_the_two_halves(stock, ours, apply_scale):
    def chunked(module):
        module.forward = lambda m, _, biases: module._wrap_up(
            folding.softmax_attention(*module._prep_qkv(m, m, apply_scale=apply_scale), biases), m
        )
        return module

    layer, inputs = chunked(ours(stock)), msa_inputs()
    assert_same(layer._prep_qkv(*inputs[:2]), stock._prep_qkv(*inputs[:2]))
    assert_same(results(layer, *inputs), results(chunked(stock), *inputs))


def test_a_subclass_of_the_layer_keeps_its_own_half(stock):
    class Doubled(fusedops.nn.GateAttention):
        def _wrap_up(self, o, q_x):
            return 2 * super()._wrap_up(o, q_x)

    layer, inputs = as_layer(stock), msa_inputs()
    layer.__class__ = Doubled
    with pytest.warns(UserWarning, match="`_wrap_up` is overridden"):
        assert_same(layer(*inputs), 2 * stock(*inputs))


@both_kinds
@pytest.mark.parametrize(
    ("leading", "biases", "reason"),
    [
        ((), lambda: [sample(LENGTH) for _ in range(17)], "more than 16 biases"),
        ((2,) * 9, list, "more than 8 leading dimensions"),
    ],
)
def test_calls_past_the_limits_of_the_kernels(stock, ours, leading, biases, reason):
    m = sample(*leading, LENGTH, WIDTH)
    with pytest.warns(UserWarning, match=reason):
        assert_matches(ours(stock), stock, m, m, biases(), calls={"gate_attention": 0})


@both_kinds
def test_calls_at_the_limits_of_the_kernels(stock, ours):
    m = sample(*(2,) * 8, LENGTH, WIDTH)
    assert_matches(ours(stock), stock, m, m, [sample(LENGTH) for _ in range(16)], calls={"gate_attention": 1})


@pytest.mark.parametrize(
    ("bias", "reason"),
    [(0.5, "a bias is not a tensor"), (torch.ones(ROWS, 1, 1, 1), "a bias does not broadcast to the scores")],
)
def test_a_patched_class_takes_the_biases_that_it_took(stock, bias, reason):
    m = sample(LENGTH, WIDTH)
    with pytest.warns(UserWarning, match=reason):
        assert_matches(patched_copy(stock), stock, m, m, [bias], calls={"gate_attention": 0})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_flash": True, "flash_mask": torch.ones(7)}, "it was called with `flash_mask`"),
        ({"biases": [torch.arange(7) > 2]}, "a bias is not floating-point"),
    ],
)
def test_a_patched_class_keeps_its_meaning_of_other_arguments(options, reason):
    _, theirs = pair()
    with pytest.warns(UserWarning, match=reason):
        inputs = sample(4, C_Q), sample(7, C_KV)
        assert_matches(patched_copy(theirs), theirs, *inputs, calls={"gate_attention": 0}, **options)


def test_patches_a_class_with_protenixs_interface():
    base = esmfold().EsmFoldAttention

    class Linear(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            vars(self).update(vars(base(C_Q, C_KV, C_KV, C_HIDDEN, HEADS)), num_heads=HEADS)
            self.linear_q = Linear(C_Q, C_HIDDEN * HEADS)

        def _prep_qkv(self, q_x, kv_x):
            return base._prep_qkv(self, q_x, kv_x)

        def _wrap_up(self, o, q_x):
            return base._wrap_up(self, o, q_x)

        def forward(self, q_x, kv_x, attn_bias=None, n_queries=None, inf=1e10):
            return base.forward(self, q_x, kv_x, [attn_bias if attn_bias.dim() > q_x.dim() else attn_bias[:, None]])

    named("protenix.model.modules.primitives", Linear)
    theirs = randomized(named("protenix.model.modules.primitives", Attention)())
    ours, inputs = patched_copy(theirs), (sample(2, 4, C_Q), sample(2, 7, C_KV))
    for bias in (sample(2, 4, 7), sample(2, HEADS, 4, 7)):
        assert_matches(ours, theirs, *inputs, bias, None, 1e10, calls=ONE_CALL)
    with pytest.warns(UserWarning, match="it was called with `n_queries`"):
        assert_matches(ours, theirs, *inputs, bias, 2, calls={"gate_attention": 0})
    ours.linear_q.precision = torch.float32
    assert_matches(ours, theirs, *inputs, bias, calls={"gate_attention": 0})
    assert "`linear_q` has a precision of its own" in fusedops.patch(ours).skipped[""]

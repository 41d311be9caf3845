"""GateAttention and patched attention classes, against ESMFold's."""

import math

import pytest
import torch

import fusedops
from tests.contract.checks import assert_identical, assert_same
from tests.nn.checks import assert_matches, never_unfused, patched_copy, randomized, results, sample
from tests.op_calls import RecordCalls
from tests.patching.models import esmfold

pytestmark = never_unfused

C_Q, C_KV, C_HIDDEN, HEADS = 10, 6, 5, 3
ONE_CALL = {"gate_attention": 1}


def pair(gating=True):
    theirs = randomized(esmfold().EsmFoldAttention(C_Q, C_KV, C_KV, C_HIDDEN, HEADS, gating))
    ours = fusedops.nn.GateAttention(C_Q, C_KV, C_KV, C_HIDDEN, HEADS, gating, dtype=torch.float64)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


@pytest.mark.parametrize("gating", [False, True])
@pytest.mark.parametrize(
    ("q_leading", "kv_leading", "bias_shapes"),
    [
        ((), (), []),
        ((2,), (2,), [(2, HEADS, 4, 7)]),
        ((2, 3), (2, 3), [(2, 3, 1, 1, 7), (2, 1, HEADS, 4, 7)]),
        ((2, 1, 3), (2, 1, 3), [(7,), (4, 1), (HEADS, 1, 1), ()]),
        ((2, 3), (2, 1), [(3, 1, 4, 7)]),
    ],
)
def test_matches_esmfold(gating, q_leading, kv_leading, bias_shapes):
    ours, theirs = pair(gating)
    inputs = sample(*q_leading, 4, C_Q), sample(*kv_leading, 7, C_KV), [sample(*s) for s in bias_shapes] or None
    for layer in (ours, patched_copy(theirs)):
        assert_matches(layer, theirs, *inputs, calls=ONE_CALL)


@pytest.mark.parametrize("starting", [False, True])
@pytest.mark.parametrize(("chunk_size", "calls"), [(None, 1), (4, 3)])
def test_stands_in_inside_triangle_attention(starting, chunk_size, calls):
    theirs, ours = (randomized(esmfold().EsmFoldTriangleAttention(C_Q, C_HIDDEN, HEADS, starting)) for _ in range(2))
    ours.mha = fusedops.nn.GateAttention(C_Q, C_Q, C_Q, C_HIDDEN, HEADS).double()
    ours.load_state_dict(theirs.state_dict())
    x, mask = sample(2, 6, 6, C_Q), (torch.rand(2, 6, 6) + torch.eye(6) > 0.3).double()
    assert_matches(ours, theirs, x, mask, chunk_size, calls={"gate_attention": calls})


def test_biases_are_not_expanded():
    biases = [sample(2, 3, 1, 1, 7).detach(), sample(2, 1, HEADS, 4, 7)]
    with RecordCalls() as record:
        pair()[0](sample(2, 3, 4, C_Q), sample(2, 3, 7, C_KV), biases)
    given = [x for argument in record.calls[0].args if isinstance(argument, list) for x in argument]
    assert [(x.data_ptr(), x.shape) for x in given] == [(x.data_ptr(), x.shape) for x in biases]


@pytest.mark.parametrize("which", "qkvgo")
def test_each_linear_may_have_a_bias(which):
    options = {f"{name}_bias": name == which for name in "qkvgo"}
    layer = randomized(fusedops.nn.GateAttention(C_Q, C_KV, C_KV, C_HIDDEN, HEADS, **options))
    assert [key for key in layer.state_dict() if key.endswith("bias")] == [f"linear_{which}.bias"]
    inputs = sample(2, 4, C_Q), sample(2, 7, C_KV), [sample(4, 7), torch.rand(2, 1, 1, 7) < 0.7]
    fused = results(layer, *inputs)
    layer.linear_v.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="GateAttention runs unfused, because `linear_v` has hooks"):
        assert_same(results(layer, *inputs), fused)


def test_starts_as_alphafolds_does():
    layer = fusedops.nn.GateAttention(64, 32, 32, 16, 4)
    for linear in (layer.linear_q, layer.linear_k, layer.linear_v):
        glorot_bound = math.sqrt(6 / sum(linear.weight.shape))
        assert linear.weight.abs().max().item() == pytest.approx(glorot_bound, rel=0.01)
    assert not any(x.any() for x in (layer.linear_o.weight, layer.linear_o.bias, layer.linear_g.weight))
    assert_identical(layer.linear_g.bias, torch.ones(64))


def test_wrong_arguments():
    layer, (q_x, kv_x) = pair()[0], (sample(4, C_Q), sample(7, C_KV))
    with pytest.raises(ValueError, match="c_k and c_v are both the width of kv_x, got 2 and 3"):
        fusedops.nn.GateAttention(4, 2, 3, 4, 1)
    with pytest.raises(ValueError, match="c_hidden and no_heads must be positive, got 4 and 0"):
        fusedops.nn.GateAttention(4, 4, 4, 4, 0)
    with pytest.raises(ValueError, match=r"kv_x must have shape \[\*, length, 6\], got \[4, 10\]"):
        layer(q_x, q_x)
    with pytest.raises(TypeError, match="biases must be a list of tensors"):
        layer(q_x, kv_x, sample(4, 7))
    with pytest.raises(TypeError, match="`n_queries` is not supported"):
        layer(q_x, kv_x, n_queries=2)
    with pytest.raises(RuntimeError, match=r"must broadcast to the scores' shape \[3, 4, 7\], got \[4, 8\]"):
        layer(q_x, kv_x, [sample(4, 8)])

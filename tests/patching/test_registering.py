"""Blocks that are known by name, or that a user registers."""

import pytest
import torch
from torch import nn

import fusedops
from tests.contract.checks import assert_same
from tests.nn.checks import assert_matches, never_unfused, patched_copy, randomized, results, sample
from tests.patching import folding

WIDTH, HEADS, RESIDUES = 8, 2, 5
ONCE, NEVER = {"gate_attention": 1}, {"gate_attention": 0}


def triangle_attention():
    """Of a new class, with the interface of boltz's."""

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.no_heads = HEADS
            for name in "qkvgo":
                setattr(self, f"linear_{name}", nn.Linear(WIDTH, WIDTH, bias=False))

        def forward(self, q_x, kv_x, tri_bias, mask_bias, mask, use_kernels=False):
            projected = self.linear_q(q_x), self.linear_k(kv_x), self.linear_v(kv_x)
            q, k, v = (x.unflatten(-1, (HEADS, -1)).transpose(-2, -3) for x in projected)
            attended = folding.softmax_attention(q * q.shape[-1] ** -0.5, k, v, [mask_bias, tri_bias])
            return self.linear_o(attended.flatten(-2) * self.linear_g(q_x).sigmoid())

    return randomized(Attention())


def fused(module, q_x, kv_x, tri_bias, mask_bias, mask, use_kernels=False):
    if use_kernels:
        return NotImplemented
    linears = module.linear_q, module.linear_k, module.linear_v, module.linear_g
    q, k, v, gate = (linear.weight.T.unflatten(1, (module.no_heads, -1)) for linear in linears)
    out = module.linear_o.weight.T.unflatten(0, (module.no_heads, -1))
    weights = {"gate_linear_weight": gate, "out_linear_weight": out, "merge_qkv": False}
    return fusedops.fused_gate_attention(q_x, kv_x, q, k, v, nonbatched_bias=tri_bias, attn_mask=mask_bias, **weights)


def example(module=None):
    x, mask = sample(1, RESIDUES, RESIDUES, WIDTH), torch.ones(1, RESIDUES, 1, 1, RESIDUES, dtype=torch.bool)
    return x, x, sample(1, 1, HEADS, RESIDUES, RESIDUES), sample(*mask.shape), mask


def registered(function=fused):
    stock = triangle_attention()
    fusedops.register_block(type(stock), function, example=example)
    return stock


@never_unfused
def test_a_registered_block_is_fused_and_can_be_unpatched():
    stock = registered()
    patched = patched_copy(stock)
    assert fusedops.patch(patched).fused == {"": "Attention"}
    assert_matches(patched, stock, *example(), calls=ONCE)
    torch.compiler.reset()
    compiled, inputs = torch.compile(patched, fullgraph=True, backend="eager"), example()
    assert_same(results(compiled, *inputs), results(stock, *inputs))
    fusedops.unpatch(patched)
    assert_matches(patched, stock, *example(), calls=NEVER)


def test_its_function_may_decline():
    stock = registered()
    with pytest.warns(UserWarning, match="its registered function declined the call"):
        assert_matches(patched_copy(stock), stock, *example(), use_kernels=True, calls=NEVER)


def adapt(module):
    module.linear_v.__class__ = Adapted


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x


@pytest.mark.parametrize(
    ("change", "reason"),
    [(lambda x: x.linear_q.register_forward_hook(lambda *call: 2 * call[2]), "has hooks"), (adapt, "another result")],
)
def test_it_is_guarded_like_any_other(change, reason):
    stock = registered()
    patched = patched_copy(stock)
    for module in (patched, stock):
        change(module)
    with pytest.warns(UserWarning, match=reason):
        assert_matches(patched, stock, *example(), calls=NEVER)


def test_a_wrong_function_never_runs_on_the_model():
    stock = registered(lambda module, q_x, kv_x, tri_bias, *rest: fused(module, q_x, kv_x, tri_bias.detach(), *rest))
    assert "another gradient" in fusedops.patch(patched_copy(stock)).skipped[""]


def test_register_block_checks_its_arguments():
    with pytest.raises(TypeError, match=r"cls must be a subclass of torch\.nn\.Module, got Linear"):
        fusedops.register_block(nn.Linear(1, 1), fused, example=example)
    with pytest.raises(TypeError, match="example must be callable, got tuple"):
        fusedops.register_block(nn.Linear, fused, example=example())


UPSTREAM_CHANGES = {
    "clamp": lambda module, out: out.clamp(-100, 100),
    "training": lambda module, out: out if module.training else 2 * out,
    "detach": lambda module, out: 0.5 * out + 0.5 * out.detach(),
    "scale": lambda module, out: 1.01 * out,
}


@pytest.mark.parametrize("change", UPSTREAM_CHANGES.values(), ids=UPSTREAM_CHANGES)
def test_a_known_name_is_not_trusted(change):
    class Attention(folding.Attention):
        def forward(self, q_x, kv_x, biases=None):
            return change(self, super().forward(q_x, kv_x, biases))

    module = folding.named(folding.PRIMITIVES, Attention)(WIDTH, WIDTH, WIDTH, 4, HEADS)
    assert "in a trial, its own code gave another" in fusedops.patch(module).skipped[""]
    assert type(module) is Attention

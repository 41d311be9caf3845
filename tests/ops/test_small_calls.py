"""A drop-in leaves a call to torch where that is faster, and runs its kernel from there on."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fusedops.nn import functional
from tests.op_calls import RecordCalls

pytestmark = pytest.mark.small_calls


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def classes(rows, count):
    return torch.randint(count, (rows,))


def attention(queries, keys, rate=0.0):
    return leaf(1, 8, queries, 64), leaf(1, 8, keys, 64), leaf(1, 8, keys, 64), None, rate


def torch_linear_cross_entropy(x, weight, target):
    return F.cross_entropy(F.linear(x, weight), target)


SMALL = {
    "few dropped": ("dropout", lambda: (leaf(16, 64), 0.3)),
    "few logits": ("cross_entropy", lambda: (leaf(8, 65), classes(8, 65))),
    "few classes": ("cross_entropy", lambda: (leaf(40_000, 2), classes(40_000, 2))),
    "a tiny head": ("linear_cross_entropy", lambda: (leaf(8, 16), leaf(65, 16), classes(8, 65))),
    "few scores": ("scaled_dot_product_attention", lambda: attention(33, 16)),
    "few queries in training": ("scaled_dot_product_attention", lambda: attention(8, 512)),
    "few queries with dropout": ("scaled_dot_product_attention", lambda: attention(2, 512, 0.3)),
}
LARGE = {
    "dropout": lambda: (leaf(256, 64), 0.3),
    "cross_entropy": lambda: (leaf(64, 1024), classes(64, 1024)),
    "linear_cross_entropy": lambda: (leaf(64, 64), leaf(128, 64), classes(64, 128)),
    "scaled_dot_product_attention": lambda: attention(64, 64),
}


def seeded(function, arguments):
    torch.manual_seed(1)
    with RecordCalls() as record:
        return function(*arguments), record.count("")


@pytest.mark.parametrize(("name", "make"), SMALL.values(), ids=SMALL)
def test_a_small_call_is_torchs(name, make):
    arguments = make()
    torchs = torch_linear_cross_entropy if name == "linear_cross_entropy" else getattr(F, name)
    result, kernels = seeded(getattr(functional, name), arguments)
    assert kernels == 0 and torch.equal(result, seeded(torchs, arguments)[0])


@pytest.mark.parametrize("name", LARGE)
def test_a_larger_call_is_ours(name):
    assert seeded(getattr(functional, name), LARGE[name]())[1] == 1


@pytest.mark.parametrize(("queries", "kernels"), [(1, 1), (20, 0), (64, 1)])
def test_inference_is_torchs_between_decoding_and_many_queries(queries, kernels):
    with torch.no_grad():
        assert seeded(functional.scaled_dot_product_attention, attention(queries, 2048))[1] == kernels


@pytest.mark.parametrize("queries", [2, 8, 64])
def test_checkpointing_draws_the_same_mask_on_either_side_of_a_limit(queries):
    arguments, gradients = attention(queries, 512, 0.3), []
    ours = functional.scaled_dot_product_attention
    for run in (ours, lambda *given: checkpoint(ours, *given, use_reentrant=True)):
        arguments[0].grad = None
        out, _ = seeded(run, arguments)
        out.square().sum().backward()
        gradients.append(arguments[0].grad)
    assert torch.equal(*gradients)


def test_an_exported_program_is_not_tied_to_one_side_of_a_limit():
    class Loss(torch.nn.Module):
        def forward(self, logits, target):
            return functional.cross_entropy(logits, target)

    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(Loss(), (torch.randn(4, 65), classes(4, 65)), dynamic_shapes=(rows, rows))
    arguments = torch.randn(2000, 65), classes(2000, 65)
    torch.testing.assert_close(program.module()(*arguments), F.cross_entropy(*arguments))

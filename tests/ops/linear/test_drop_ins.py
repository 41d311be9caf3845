"""`linear`, `addmm`, `matmul` and `bmm` beside torch's functions of those names."""

import pytest
import torch
import torch.nn.functional as F

from fusedops.ops import linear as ours
from tests.contract.checks import assert_same, upstream
from tests.op_calls import RecordCalls

TORCHS = {"linear": F.linear, "addmm": torch.addmm, "matmul": torch.matmul, "bmm": torch.bmm}
CALLS = [
    ("linear", [(4,), (3, 4)]),
    ("linear", [(2, 5, 4), (3, 4), (3,)]),
    ("linear", [(0, 4), (3, 4), (3,)]),
    ("addmm", [(3,), (5, 4), (4, 3)]),
    ("addmm", [(1, 3), (5, 4), (4, 3)]),
    ("bmm", [(2, 5, 4), (2, 4, 3)]),
    ("bmm", [(2, 5, 0), (2, 0, 3)]),
    *(
        ("matmul", [left, right])
        for left in [(4,), (5, 4), (1, 4), (2, 5, 4), (3, 1, 5, 4)]
        for right in [(4,), (4, 3), (2, 4, 3), (1, 2, 4, 1)]
    ),
]
every_call = pytest.mark.parametrize(("name", "shapes"), CALLS, ids=str)


def leaves(shapes, dtype=torch.float64):
    """With their axes in reverse in memory."""
    tensors = (torch.randn(shape[::-1], dtype=dtype) for shape in shapes)
    return [tensor.permute(*range(tensor.dim())[::-1]).requires_grad_() for tensor in tensors]


def results(function, tensors):
    """The result is changed in place, as by an activation."""
    out = function(*tensors).mul_(2)
    return out, *torch.autograd.grad(out, [each for each in tensors if each.requires_grad], upstream(out))


@every_call
def test_results_and_strides_are_torchs(name, shapes):
    tensors = leaves(shapes)
    for frozen in (None, *range(len(tensors))):
        given = [each.detach() if index == frozen else each for index, each in enumerate(tensors)]
        got, expected = results(getattr(ours, name), given), results(TORCHS[name], given)
        assert_same(got, expected)
        assert got[0].is_contiguous() and expected[0].is_contiguous()
    with RecordCalls() as record:
        getattr(ours, name)(*tensors)
    assert len(record.calls) == 1


@every_call
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(name, shapes, dtype):
    first, *rest = leaves(shapes, torch.float32)
    for tensors in ([first, *rest], [first.detach().to(dtype).requires_grad_(), *(each.detach() for each in rest)]):
        got, expected = (results(torch.autocast("cpu", dtype)(f), tensors) for f in (getattr(ours, name), TORCHS[name]))
        for mine, theirs in zip(got, expected, strict=True):
            slack = 2 * torch.finfo(dtype).eps * (theirs.abs().max().item() if theirs.numel() else 0)
            torch.testing.assert_close(mine, theirs, atol=slack, rtol=0)


def test_autocast_leaves_float64_alone():
    tensors = leaves([(5, 4), (3, 4)])
    with torch.autocast("cpu"):
        assert_same(ours.linear(*tensors), F.linear(*tensors))


@pytest.mark.parametrize(("name", "shapes"), [CALLS[1], CALLS[3], CALLS[5]], ids=str)
@pytest.mark.parametrize("frozen", [False, True])
def test_third_derivatives(name, shapes, frozen):
    tensors = leaves(shapes)
    tensors[2 if name == "addmm" else 1].requires_grad_(not frozen)

    def third(function):
        value = function(*tensors)
        for _ in range(3):
            gradients = torch.autograd.grad(
                value.sin().sum(), [t for t in tensors if t.requires_grad], create_graph=True
            )
            value = torch.cat([gradient.flatten() for gradient in gradients])
        return value

    assert_same(third(getattr(ours, name)), third(TORCHS[name]))


@pytest.mark.parametrize("autocast", [False, True])
def test_they_compile_whole(autocast):
    x, weight, bias, keys = leaves([(2, 5, 4), (3, 4), (3,), (2, 3, 6)], torch.float32)

    def model(x, weight, bias, keys):
        with torch.autocast("cpu", enabled=autocast):
            return ours.matmul(ours.linear(x, weight, bias), keys)

    tensors = [x, weight.detach(), bias.detach(), keys]
    assert_same(results(torch.compile(model, fullgraph=True, backend="aot_eager"), tensors), results(model, tensors))


class Subclass(torch.Tensor):
    pass


def test_other_calls_are_not_taken():
    x, weight, row, stack = torch.ones(5, 4), torch.ones(4, 4), torch.ones(4), torch.ones(2, 4, 4)
    for unusual in (
        weight.double(),
        weight.long(),
        weight.to("meta"),
        weight.to_sparse(),
        weight.as_subclass(Subclass),
    ):
        assert ours.linear(x, unusual) is ours.matmul(unusual, weight) is ours.addmm(row, x, unusual) is NotImplemented
    refused = [
        ours.linear(x.long(), weight.long()),
        ours.linear(x.cfloat(), weight.cfloat()),
        ours.linear(x, weight[:, :3]),
        ours.linear(x, row),
        ours.linear(row[0], weight),
        ours.linear(x, weight, x),
        ours.linear(x, weight, row.double()),
        ours.addmm(x, x, weight),
        ours.addmm(row, stack, weight),
        ours.addmm(row, x, weight, beta=0),
        ours.addmm(row, x, weight, alpha=2.0),
        ours.addmm(row, x, weight, out=x),
        ours.addmm(row, x, weight, torch.float32),
        ours.addmm(1, row, 1, x, weight),
        ours.matmul(x, x),
        ours.matmul(x, 2),
        ours.matmul(row[0], row),
        ours.matmul(stack, torch.ones(3, 4, 4)),
        ours.matmul(x, weight, out=x),
        ours.bmm(x, weight),
        ours.bmm(stack, stack[:1]),
        ours.bmm(stack, stack, out_dtype=torch.float32),
    ]
    assert [index for index, result in enumerate(refused) if result is not NotImplemented] == []

"""What drawn calls are too small or too tame to show: long sums, long scans, streams, integers and stray NaN."""

import math

import pytest
import torch

from tests.elementwise.drawn import K, mix, recur


def randn(device, *shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device).requires_grad_()


def stream_reference(a, b, c):
    h = s = torch.zeros_like(a[:, 0])
    ys = []
    for row in zip(a.unbind(1), b.unbind(1), strict=True):
        h, s, y, _ = recur(h, s, *row, c)
        ys.append(y)
    return torch.stack(ys, 1)


@pytest.mark.parametrize(
    "shapes", [[(), (), ()], [(3, 1, 5), (4, 1), (5,)], [(1,), (2, 0), (1, 1)], [(7, 1), (1, 40), ()]]
)
def test_inputs_without_shapes_broadcast(ops, device, shapes):
    inputs = [randn(device, *shape) for shape in shapes]
    out, total = ops.broadcast(*inputs, K)
    expected, terms = mix(*torch.broadcast_tensors(*inputs))
    torch.testing.assert_close((out, total), (expected, terms.sum()))
    gradients = torch.autograd.grad(out.sum() + total, inputs)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected.sum() + terms.sum(), inputs))


def test_integers_in_and_out(ops, device):
    a = torch.tensor([1.5, -2.75, 0.0], device=device)
    b, c = torch.tensor([3, 300, 0], device=device).short(), torch.tensor([255, 0, 1], device=device).byte()
    whole, nonzero = ops.counts(a.requires_grad_(), b, c, 2.0)
    assert (whole.dtype, whole.tolist(), nonzero.tolist()) == (torch.int32, [514, -825, 2], [True, True, False])
    assert not whole.requires_grad


def test_a_stream_goes_chunk_by_chunk_with_its_gradients(ops, device):
    inputs = a, b, c = randn(device, 2, 23, 5), randn(device, 2, 23, 5), randn(device, 5)
    states, chunks = (), []
    for rows in zip(a.split([9, 0, 1, 13], 1), b.split([9, 0, 1, 13], 1), strict=True):
        y, _, *states = ops.stream(*rows, c, *states)
        chunks.append(y)
    ours, theirs = torch.cat(chunks, 1), stream_reference(*inputs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_stream_of_half_types_keeps_its_state(ops, device, dtype):
    x = torch.ones(400, 2, dtype=dtype, device=device, requires_grad=True)
    h = start = torch.zeros(2, dtype=dtype, device=device, requires_grad=True)
    for row in x.split(1):
        h = ops.average(row, h)
    whole = ops.average(x, start)
    assert h.dtype == torch.float32
    assert h.tolist() == whole.tolist() == pytest.approx([1 - 0.999**400] * 2, rel=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (x, start)) for each in (h, whole)), rtol=0, atol=0)


def test_autocast_leaves_a_state_alone(ops, device):
    x, h = torch.ones(1, 2, device=device), torch.full((2,), 0.3001, device=device)
    with torch.autocast(device.type):
        ours = ops.average(x, h)
    torch.testing.assert_close(ours, h + 0.001 * (1 - h))


@pytest.mark.cpu_kernels
def test_a_scan_whose_history_takes_several_segments(ops, device):
    inputs = randn(device, 1, 500, 400), randn(device, 1, 500, 400), randn(device, 400)
    ys = ops.stream(*inputs)[0], stream_reference(*inputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in ys))


def test_a_long_sum_is_accurate_and_repeats(ops, backend, device):
    count = 50_000 if backend.name == "emulated" else 5_000_000
    one = torch.ones((), device=device)
    a = torch.full((), 0.1, device=device).expand(count)
    totals = [ops.broadcast(a, one, one, K)[1].item() for _ in range(2)]
    assert totals[0] == totals[1] == pytest.approx(count * math.tanh(0.55), rel=1e-5)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("threads", [1, 3, 12])
def test_any_number_of_threads(ops, threads):
    inputs = randn("cpu", 700, 1), randn("cpu", 330), randn("cpu")
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        ours = torch.autograd.grad(ops.broadcast(*inputs, K)[1], inputs)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(ours, torch.autograd.grad(mix(*inputs)[1].sum(), inputs))


def test_unused_lanes_reach_no_sum(ops, device):
    """With an infinite k, a lane that is padded with c = 0 gives NaN."""
    a, b, c = (torch.ones(shape, device=device, requires_grad=True) for shape in ((3, 5), (5,), ()))
    out = ops.broadcast(a, b, c * torch.ones(5, device=device), math.inf)[0]
    assert out.isposinf().all()
    assert [each.tolist() for each in torch.autograd.grad(out.sum(), (b, c))] == [[3] * 5, math.inf]


def test_wrong_calls_name_the_argument(ops, device):
    x = torch.ones(2, 3, device=device)
    with pytest.raises(RuntimeError, match="broadcast: `b` does not broadcast: its dimension -2 has size 3"):
        ops.broadcast(x, x.T, x, K)
    with pytest.raises(RuntimeError, match="`a` must be float64, float32, bfloat16 or float16"):
        ops.broadcast(x.long(), x.long(), x, K)
    with pytest.raises(RuntimeError, match=r"`c` must be float64, .* bool, uint8 or a signed integer"):
        ops.broadcast(x, x, x.cfloat(), K)
    with pytest.raises(RuntimeError, match=r"`initial_h` must have shape \[B, C\]"):
        ops.stream(x[None], x[None], x[0], x)
    with pytest.raises(RuntimeError, match="`initial_h` must have the dtype of the other inputs, or float32"):
        ops.average(x, x[0].double())

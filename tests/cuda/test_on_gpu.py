"""What only a GPU can show: streams, graphs, devices, and sizes past 16-bit grids and 32-bit offsets."""

import pytest
import torch

import fusedops
from fusedops.cli import new
from fusedops.testing import check_op
from tests.contract.case import all_cases, convert, floats
from tests.contract.checks import DTYPES, MEDIUM, assert_identical, assert_same, gradients, results

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CASES = all_cases()


def for_each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def step(case, arguments):
    """A forward and a backward that bring nothing from the host."""
    out = case.function(**arguments)
    return {"out": out.detach(), **gradients(out, arguments, out.detach())}


def capture(case, arguments):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(case, convert(arguments))
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(case, arguments)
    return graph, captured


@for_each(CASES)
def test_agrees_with_the_cpu(case):
    assert_same(*(results(case.function, case.arguments(device, **MEDIUM)) for device in ("cuda", "cpu")))


@for_each(CASES)
def test_work_goes_to_the_current_stream(case):
    """The inputs become right only after a long wait on that stream, so a kernel on any other sees NaN."""
    arguments = case.arguments("cuda", **MEDIUM)
    expected = step(case, arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = convert(arguments)
        step(case, late)  # Fills this stream's memory pool, since a fresh allocation may wait for the device.
        late[case.data].detach().fill_(torch.nan)
        torch.cuda._sleep(200_000_000)
        late[case.data].detach().copy_(arguments[case.data].detach())
        got = step(case, late)
    torch.cuda.synchronize()
    assert_same(got, expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@for_each(CASES)
def test_a_step_replays_from_a_cuda_graph(case, dtype):
    """Capture fails if anything waits for the device."""
    arguments = case.arguments("cuda", DTYPES[dtype], **MEDIUM)
    graph, captured = capture(case, arguments)
    arguments[case.data].detach().normal_()
    graph.replay()
    expected = step(case, convert(arguments))
    for name, value in expected.items():
        slack = 16 * torch.finfo(value.dtype).eps * max(value.abs().max().item(), 1)
        torch.testing.assert_close(captured[name], value, atol=slack, rtol=0)


@for_each([case for case in CASES if case.dropout])
def test_each_replay_draws_new_masks(case):
    graph, captured = capture(case, case.arguments("cuda", **MEDIUM) | dict(case.dropout))
    outputs = []
    for seed in (1, None, 1):
        if seed is not None:
            torch.manual_seed(seed)
        graph.replay()
        outputs.append(captured["out"].clone())
    assert not torch.equal(outputs[0], outputs[1])
    assert_identical(outputs[0], outputs[2])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@for_each(CASES)
def test_runs_on_a_device_that_is_not_current(case):
    first, second = (results(case.function, case.arguments(f"cuda:{index}", **MEDIUM)) for index in range(2))
    assert second["out"].device.index == 1
    assert torch.cuda.current_device() == 0
    assert_same(second, first)


@for_each(CASES)
def test_a_batch_past_the_limit_of_a_grid(case):
    arguments = case.arguments("cuda", batch=70_000)
    got, expected = (results(function, arguments) for function in (case.function, case.reference))
    torch.testing.assert_close(got, expected, atol=1e-8, rtol=1e-8)


@for_each(CASES)
def test_inductor_and_autocast(case):
    arguments = case.arguments("cuda", torch.float32, **MEDIUM)
    with torch.autocast("cuda", torch.bfloat16):
        out, expected = torch.compile(case.function, fullgraph=True)(**arguments), case.function(**arguments)
    torch.testing.assert_close(out, expected)
    assert all(
        grad.isfinite().all()
        for grad in torch.autograd.grad(out.sum(), list(floats(arguments).values()), materialize_grads=True)
    )


def test_feedforward_past_32_bit_offsets():
    """Every row is the same, so every row of the result must be."""
    if torch.cuda.mem_get_info()[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB of GPU memory")
    width = 256
    row, w1, w2 = (torch.randn(rows, width, device="cuda", dtype=torch.bfloat16) / 4 for rows in (1, width, width))
    x = row.repeat(2**31 // width + 999, 1).requires_grad_()
    out = fusedops.fused_feedforward(x, w1, w2, activation="gelu", training=False)
    (grad,) = torch.autograd.grad(out, x, x.detach())
    for result in (out.detach(), grad):
        assert result[0].abs().max() > 0
        torch.testing.assert_close(result[-2000:], result[:2000])


@for_each([case for case in CASES if "cross_entropy" not in case.name])  # a loss allocates too little
def test_running_out_of_memory_is_torchs_own_error(case):
    arguments = case.arguments("cuda", torch.float32, batch=20_000, length=16, width=64)
    step(case, case.arguments("cuda", torch.float32))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**24) / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. Tried to allocate"):
            case.function(**arguments)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert step(case, arguments)["out"].isfinite().all()


def test_a_users_plugin(tmp_path):
    new.run(tmp_path / "gpu_swish", "cpp")
    ops = fusedops.load("gpu_swish", [*tmp_path.rglob("*.cpp"), *tmp_path.rglob("*.cu")])
    check_op(ops.gpu_swish, torch.randn(5, 7, device="cuda"), reference=torch.nn.functional.silu)

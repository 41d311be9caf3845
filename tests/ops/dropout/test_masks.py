"""The kernel that draws torch's masks, and how it shares the generator."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusedops.nn.functional import dropout
from fusedops.ops import _generator, _masks
from fusedops.ops._dropout import keep_mask
from tests.contract.checks import assert_identical, threads
from tests.op_calls import profiled_calls

pytestmark = pytest.mark.cpu_kernels


def assert_draws_as_torch(generator, count, rate):
    mask, state = torch.ops.fusedops.draw_mask(generator.get_state(), count, rate)
    expected = torch.empty(count, dtype=torch.bool).bernoulli_(1 - rate, generator=generator)
    assert torch.equal(keep_mask((8 * len(mask),), rate, mask), torch.nn.functional.pad(expected, (0, -count % 8)))
    assert torch.equal(state, generator.get_state())


@pytest.mark.parametrize("used", [0, 1, 2, 311, 622, 623, 624, 625])
def test_from_any_place_in_the_generators_block(used, device):
    for count in (1, 7, 8, 33, 311, 312, 313, 1247, 1248, 1249, 2496, 5000):
        generator = torch.Generator().manual_seed(count)
        torch.rand(used, generator=generator)
        assert_draws_as_torch(generator, count, 0.3)


@pytest.mark.parametrize("thread_count", [1, 2, 3, 64])
def test_on_any_number_of_threads(thread_count, device):
    with threads(thread_count):
        assert_draws_as_torch(torch.Generator(), 400_003, 0.1)


def test_a_draw_next_to_the_limit_is_decided_by_its_last_bit(device):
    for draw in torch.rand(40, dtype=torch.float64, generator=torch.Generator()).tolist():
        for kept_share in (draw, draw + 2**-53):
            assert_draws_as_torch(torch.Generator(), 40, 1 - kept_share)


def test_a_spare_normal_number_stays_in_the_generator():
    generator = torch.Generator()
    torch.randn(1, dtype=torch.float64, generator=generator)
    assert_draws_as_torch(generator, 100, 0.5)


@pytest.fixture
def no_earlier_threads(monkeypatch):
    """Whichever threads pytest and other tests have left behind count as waiting."""
    earlier = [frame.f_code for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    is_waiting = _generator._is_waiting
    monkeypatch.setattr(_generator, "_is_waiting", lambda frame: frame.f_code in earlier or is_waiting(frame))


def kernel_draws():
    """Whether it does within a few calls. A thread that stirs during one leaves that one to torch."""
    with profiled_calls() as calls:
        for _ in range(20):
            dropout(torch.ones(10))
            time.sleep(0.001)
    return any(call.name.endswith("::draw_mask") for call in calls)


def test_the_kernel_draws_only_while_other_threads_wait(no_earlier_threads):
    dropout(torch.ones(10))
    assert kernel_draws()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert kernel_draws()
        # For all that its frame shows, this thread could be inside torch.rand.
        started, lock = threading.Event(), threading.Lock()
        with lock:
            pool.submit(lambda: (started.set(), lock.acquire()))
            started.wait()
            assert not kernel_draws()


@pytest.mark.parametrize("differs", ["nothing", "_by_bernoulli", "_by_dropout", "_by_attention"])
def test_the_comparison_with_torch_sees_a_difference_and_leaves_no_trace(differs, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    if original := getattr(_masks, differs, None):
        monkeypatch.setattr(_masks, differs, lambda *args, **kwargs: ~original(*args, **kwargs))
    before = torch.get_rng_state()
    assert _masks._matches_torch.__wrapped__() == (differs == "nothing")
    assert_identical(torch.get_rng_state(), before)


def test_the_first_call_of_a_process_is_torchs_too():
    program = (
        "import torch, fusedops\n"
        "def run(library):\n"
        "    torch.manual_seed(0)\n"
        "    return torch.cat([library.nn.functional.dropout(torch.ones(99)), torch.rand(1)])\n"
        "assert torch.equal(run(fusedops), run(torch)) and fusedops.ops._masks._matches_torch()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_draw_that_comes_between_reading_and_storing_the_state_keeps_its_words(no_earlier_threads, monkeypatch):
    x, kernel, others = torch.ones(500), _masks.ops.draw_mask, []
    dropout(x)
    monkeypatch.setattr(_masks.ops, "draw_mask", lambda *args: others.append(torch.rand(4)) or kernel(*args))
    torch.manual_seed(0)
    got = dropout(x)
    torch.manual_seed(0)
    assert_identical((others, got), ([torch.rand(4)], torch.nn.functional.dropout(x)))


def dropout_by_rand(x):
    return 2 * x * (torch.rand(x.shape, dtype=torch.float64) < 0.5)


@pytest.mark.parametrize(
    "other", [dropout, torch.nn.functional.dropout, dropout_by_rand], ids=["ours", "torchs", "rand"]
)
def test_threads_share_out_the_masks_that_one_thread_would_draw(other, no_earlier_threads):
    x, calls = torch.ones(3000), 300

    def masks(function):
        return [function(x)[:64].tolist() for _ in range(calls)]

    functions = [dropout, other, dropout, other]
    expected = [mask for _ in functions for mask in masks(torch.nn.functional.dropout)]
    torch.manual_seed(0)
    with ThreadPoolExecutor(len(functions)) as pool:
        got = [mask for part in pool.map(masks, functions) for mask in part]
    assert sorted(got) == sorted(expected)


@pytest.mark.parametrize(
    ("size", "count", "rate", "message"),
    [
        (5055, 8, 0.5, r"`state` must have shape \[5056\]"),
        (5056, 0, 0.5, "`count` must be positive, got 0"),
        (5056, 8, 1.0, "`rate` must be above 0 and below 1, got 1"),
    ],
)
def test_wrong_arguments(size, count, rate, message):
    with pytest.raises(RuntimeError, match=message):
        torch.ops.fusedops.draw_mask(torch.get_rng_state()[:size], count, rate)


@pytest.mark.parametrize(
    "name",
    [
        "dropout_779785bf7bd9d9c8",
        "sdpa_c85d4ac28bb85edc",
        "feedforward_c284d41343d96a7a",
        "dropout_add_norm_c284d41343d96a7a",
        "gated_feedforward_b7b936cca2108976",
    ],
)
def test_ops_that_take_masks_keep_the_names_in_stored_programs(name):
    assert hasattr(getattr(torch.ops, f"_fusedops_{name}"), name.rpartition("_")[0])

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.contract.case import floats
from tests.contract.checks import LARGE, assert_same, results, threads
from tests.contract.peak_memory import STEADY_MALLOC, WORKLOADS


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("sizes", [LARGE, {"batch": 1, "length": 3, "width": 160}], ids=["tall", "wide"])
def test_any_thread_count(case, sizes, device):
    arguments = case.arguments(device, **sizes)
    expected = results(case.reference, arguments)
    for count in (1, 2, 3, 7, 64):
        with threads(count):
            assert_same(results(case.function, arguments), expected)


def test_copy_on_write_tensors(case):
    """torch forbids taking the address of one inside its thread pool."""
    arguments = case.arguments(**LARGE)
    lazy = {name: torch._lazy_clone(value.detach()).requires_grad_() for name, value in floats(arguments).items()}
    assert_same(results(case.function, arguments | lazy), results(case.reference, arguments))


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="resets and reads the peak in /proc")
@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.slow
def test_peak_memory_on_64_threads_is_within_twice_that_on_2(workload):
    def growth(count):
        command = [sys.executable, "-m", "tests.contract.peak_memory", workload, str(count)]
        root, environment = Path(__file__).parents[2], os.environ | STEADY_MALLOC
        process = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return int(process.stdout)

    assert 0 < growth(64) <= 2 * growth(2)


def test_calls_from_several_python_threads(case, device):
    jobs = [case.arguments(device, batch=2 + index, length=23 - index, width=24 + 8 * index) for index in range(4)]
    expected = [results(case.function, arguments) for arguments in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        got = list(pool.map(lambda arguments: results(case.function, arguments), jobs * 3))
    assert_same(got, expected * 3)


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and counts threads in /proc")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_data_loader_worker_runs_on_its_one_thread(case):
    """The worker is forked after this process has used its thread pool, and calls set_num_threads(1)."""
    arguments = case.arguments(**LARGE)
    expected = case.function(**arguments).detach()

    def work(_):
        before = len(os.listdir("/proc/self/task"))
        out = case.function(**arguments).detach()
        return out, len(os.listdir("/proc/self/task")) - before

    loader = torch.utils.data.DataLoader(
        [0], collate_fn=work, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    ((out, new_threads),) = loader
    assert_same(out, expected)
    assert new_threads == 0

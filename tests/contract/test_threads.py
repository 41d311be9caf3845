import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.contract.checks import LARGE, assert_same, results, threads


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("sizes", [LARGE, {"batch": 1, "length": 3, "width": 160}], ids=["tall", "wide"])
def test_any_thread_count(case, sizes, device):
    arguments = case.arguments(device, **sizes)
    expected = results(case.reference, arguments)
    for count in (1, 2, 3, 7, 64):
        with threads(count):
            assert_same(results(case.function, arguments), expected)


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

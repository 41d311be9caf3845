"""Models each workload on more cores than this machine has, by running the split for N threads on one.

    speed-up = time of the 1-thread split / (serial part + longest share of each fork-join + fork-joins * their cost)

The model knows nothing of memory bandwidth, of shared caches, or of the L2 cache that each further core brings.
"""

import argparse
import ctypes
import fnmatch
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.cpp_extension import get_cxx_compiler

from benchmarks.harness.commands import OPERATORS
from benchmarks.harness.measure import Step, fused_step

FORK_JOIN_SECONDS = 5e-6  # assumed


class Pool(ctypes.Structure):
    _fields_ = (
        ("threads", ctypes.c_int64),
        ("fork_joins", ctypes.c_int64),
        ("shares", ctypes.c_double),
        ("longest_shares", ctypes.c_double),
    )


@dataclass(frozen=True)
class Split:
    work: float
    serial: float
    longest_shares: float
    fork_joins: int

    def span(self) -> float:
        return self.serial + self.longest_shares + self.fork_joins * FORK_JOIN_SECONDS


def replace_thread_pool() -> Pool:
    """Libraries that are opened later find these symbols ahead of torch's."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "pool.so")
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run([get_cxx_compiler(), "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        return Pool.in_dll(ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL), "modelled_pool")


def run_split(step: Step, pool: Pool, threads: int) -> Split:
    pool.threads, pool.fork_joins, pool.shares, pool.longest_shares = threads, 0, 0, 0
    start = time.thread_time()
    step()
    work = time.thread_time() - start
    return Split(work, work - pool.shares, pool.longest_shares, pool.fork_joins)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.many_cores", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=["train"], help="parts of names (default: train)")
    parser.add_argument("--threads", nargs="+", type=int, default=[16, 64], metavar="N", help="default: 16 64")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="the best counts (default: 5)")
    options = parser.parse_args()
    if options.rounds < 1 or min(options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    pool = replace_thread_pool()
    torch.set_num_threads(1)
    print(f"{'':28}{'threads':>8}{'work ms':>9}{'x one':>7}{'longest':>9}{'serial':>8}{'forks':>7}{'speed-up':>9}")
    for workload in (workload for module in OPERATORS.values() for workload in module.WORKLOADS):
        if workload.device != "cpu" or not any(fnmatch.fnmatch(workload.name, f"*{p}*") for p in options.workloads):
            continue
        step, counts = fused_step(workload), (1, *options.threads)
        step()
        rounds = [[run_split(step, pool, threads) for threads in counts] for _ in range(options.rounds)]
        one, *splits = (min(runs, key=Split.span) for runs in zip(*rounds, strict=True))
        for threads, split in zip(options.threads, splits, strict=True):
            print(
                f"{workload.name:28}{threads:8}{split.work * 1e3:9.2f}{split.work / one.work:7.2f}"
                f"{split.longest_shares * 1e3:9.2f}{split.serial * 1e3:8.2f}{split.fork_joins:7}"
                f"{one.work / split.span():9.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

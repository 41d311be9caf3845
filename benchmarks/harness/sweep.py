"""Checks away from the named workloads: random shapes against eager, and growth at ten times the size."""

import random
import statistics
from collections.abc import Callable, Iterator, Sequence

from benchmarks.harness.measure import Result
from benchmarks.harness.workload import EAGER, FUSED, Shape, Workload

MODES = {"train": True, "infer": False}
# Time per FLOP rises by up to this much when a problem falls out of the caches.
GROWTH_ALLOWANCE = 1.25


def sweep_workloads(
    operator: str, random_shape: Callable[[random.Random], Shape], count: int, seed: int
) -> Iterator[Workload]:
    rng = random.Random(seed)
    for index in range(count):
        shape = random_shape(rng)
        for mode, train in MODES.items():
            yield Workload(f"{operator}-{index:02}-{mode}", shape, train)


def sweep_summary(results: Sequence[Result]) -> str:
    speedups = [result.speedup(EAGER) for result in results]
    slower = sum(result.loses_to_eager() for result in results)
    return (
        f"{len(results)} cases, {slower} slower than eager beyond noise. Speed-up: least {min(speedups):.2f}x, "
        f"geometric mean {statistics.geometric_mean(speedups):.2f}x, most {max(speedups):.2f}x"
    )


def growth_workloads(operator: str, pairs: Sequence[tuple[Shape, Shape]]) -> Iterator[tuple[Workload, Workload]]:
    for index, (usual, large) in enumerate(pairs):
        for mode, train in MODES.items():
            name = f"{operator}-{index:02}-{mode}"
            yield Workload(name, usual, train, peers=()), Workload(name, large, train, peers=())


def growth_line(usual: Result, large: Result) -> str:
    work = large.workload.flops() / usual.workload.flops() if usual.workload.flops() else 10  # one size is tenfold
    time = large.seconds[FUSED] / usual.seconds[FUSED]
    memory = large.peak[FUSED] / max(usual.peak[FUSED], 1)  # dropout allocates nothing in inference
    verdict = "ok" if max(time, memory) <= work * GROWTH_ALLOWANCE else "GROWS FASTER THAN THE WORK"
    return (
        f"{usual.workload.name}: {usual.workload.shape}, then {large.workload.shape}\n"
        f"  work {work:.1f}x, time {time:.1f}x, peak memory {memory:.1f}x: {verdict}"
    )

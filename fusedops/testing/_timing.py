"""Times several functions side by side."""

import gc
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import torch

CPU = torch.device("cpu")
QUIET_INTERVAL = 0.005
LONGEST_SPIN = 0.5


def progress(text: str) -> None:
    """Shows what is running, on one line of a terminal."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def _wait_for_idle_threads() -> None:
    """OpenMP's and ONNX Runtime's workers spin after a call, and would take cores from the next contender."""
    deadline = time.perf_counter() + LONGEST_SPIN
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(QUIET_INTERVAL)
        if time.process_time() - used < QUIET_INTERVAL / 10:
            return


def _cpu_turn(function: Callable[[], object], duration: float) -> float:
    _wait_for_idle_threads()
    times: list[float] = []
    deadline = time.perf_counter() + duration
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    # The first call also wakes the threads and fills the caches.
    return statistics.median(times[1:] or times)


def _cuda_turn(function: Callable[[], object], duration: float) -> float:
    def mean_time(calls: int) -> float:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(calls):
            function()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    torch.cuda.synchronize()
    return mean_time(max(1, round(duration / mean_time(1))))


def take_turns(
    functions: Mapping[str, Callable[[], object]],
    *,
    device: torch.device = CPU,
    rounds: int = 5,
    turn: float = 0.05,
    label: str = "",
) -> dict[str, list[float]]:
    """Seconds per call of each function, already warm, in each of `rounds` interleaved turns of `turn` seconds."""
    time_turn = _cuda_turn if device.type == "cuda" else _cpu_turn
    times: dict[str, list[float]] = {name: [] for name in functions}
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            for index in range(rounds):
                for name, function in functions.items():
                    progress(f"{label} round {index + 1}/{rounds}: {name}")
                    times[name].append(time_turn(function, turn))
    finally:
        if collecting:
            gc.enable()
        progress("")
    return times


def race(
    functions: Mapping[str, Callable[[], object]],
    *,
    device: torch.device = CPU,
    rounds: int = 5,
    turn: float = 0.05,
    label: str = "",
) -> dict[str, float]:
    """The best of each function's turns."""
    times = take_turns(functions, device=device, rounds=rounds, turn=turn, label=label)
    return {name: min(each, default=float("inf")) for name, each in times.items()}


def median_ratio(times: Sequence[float], other_times: Sequence[float]) -> float:
    """Taken within each round, so that a machine whose speed drifts slows both sides alike."""
    return statistics.median(a / b for a, b in zip(times, other_times, strict=True))

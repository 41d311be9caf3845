"""Prints results."""

import platform
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness.measure import Result
from benchmarks.harness.memory import MIB
from benchmarks.harness.workload import EAGER, FLOOR, FUSED


def hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"


def title(result: Result) -> str:
    workload = result.workload
    dtype = str(workload.dtype).removeprefix("torch.")
    threads = f", {result.threads} thread{'s' * (result.threads > 1)}" if workload.device == "cpu" else ""
    return f"{workload.name}: {workload.shape}; {dtype}{threads}"


def _verdicts(result: Result) -> Iterator[str]:
    for key, target in result.workload.targets.items():
        if key == FLOOR and (floor := result.floor()):
            multiple = result.seconds[FUSED] / floor
            yield f"{multiple:.2f}x the floor, target {target}x: {'met' if multiple <= target else 'MISSED'}"
        elif peer := result.resolve(key):
            speedup = result.speedup(peer)
            yield f"{speedup:.2f}x the speed of {peer}, target {target}x: {'met' if speedup >= target else 'MISSED'}"
    for key, target in result.workload.saved_targets.items():
        if (peer := result.resolve(key)) in result.saved:
            share = result.saved[FUSED] / result.saved[peer]
            yield f"{share:.2f}x the saved memory of {peer}, target {target}x: {'met' if share <= target else 'MISSED'}"


def table(result: Result) -> str:
    """A row for each contender and for the floor, then the verdict on each target."""

    def mebibytes(sizes: dict[str, int], name: str) -> str:
        return f"{sizes[name] / MIB:11.1f}" if name in sizes else " " * 11

    lines = [title(result), f"  {'':10}{'ms':>10}{'speed-up':>10}{'saved MiB':>11}{'peak MiB':>11}"]
    for name, seconds in result.seconds.items():
        speedup = "" if name == FUSED else f"{result.speedup(name):.2f}x"
        memory = mebibytes(result.saved, name) + mebibytes(result.peak, name)
        lines.append(f"  {name:10}{seconds * 1e3:10.3f}{speedup:>10}{memory}".rstrip())
    if result.rate and (floor := result.floor()):
        rate = f"{result.rate.flops_per_second / 1e9:.0f} GFLOP/s, from {result.rate.source}"
        lines.append(f"  {'floor':10}{floor * 1e3:10.3f}   we take {result.seconds[FUSED] / floor:.2f}x this ({rate})")
    lines += [f"  -> {verdict}" for verdict in _verdicts(result)]
    return "\n".join(lines) + "\n"


def line(result: Result) -> str:
    """One line against eager, for the sweep."""
    verdict = "SLOWER" if result.loses_to_eager() else ""
    return f"{result.speedup(EAGER):6.2f}x {result.seconds[FUSED] * 1e3:9.3f} ms {verdict:6} {title(result)}"

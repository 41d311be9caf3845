"""The three things that `python -m benchmarks` does: race, sweep and check growth."""

import fnmatch
import importlib
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.harness import chart, report, sweep
from benchmarks.harness.floor import best_gemm
from benchmarks.harness.measure import DisagreementError, Result, measure
from benchmarks.harness.peers import ONNX_RUNTIME
from benchmarks.harness.workload import EAGER, Workload
from fusedops.ops._sources import operator_names

OPERATORS = {name: importlib.import_module(f"benchmarks.{name}") for name in (*operator_names(), "plugins", "fuse")}
TARGET_THREADS = 2
RACE_TURN = 0.05
SWEEP_TURN = 0.01


def _is_picked(workload: Workload, options: Namespace) -> bool:
    return any(fnmatch.fnmatch(workload.name, f"{pattern}*") for pattern in options.workloads or ["*"])


def _variants(workload: Workload, options: Namespace) -> Iterator[tuple[Workload, int]]:
    """The workload in each dtype and thread count asked for, with the peers and targets that apply there."""
    for dtype in [getattr(torch, name) for name in options.dtype] if options.dtype else [workload.dtype]:
        peers = [name for name in workload.peers if options.peers is None or name in options.peers]
        if options.isa or dtype != torch.float32:  # it cannot be held to an instruction set, nor given bfloat16
            peers = [name for name in peers if name != ONNX_RUNTIME]
        variant = replace(workload, device=options.device, dtype=dtype, peers=peers)
        for threads in options.threads:
            if dtype == workload.dtype and threads == TARGET_THREADS and not options.isa:
                yield variant, threads
            else:
                yield replace(variant, targets={EAGER: 1.0}, saved_targets={}), threads


def _race(options: Namespace) -> Iterator[Result]:
    workloads = [workload for module in OPERATORS.values() for workload in module.WORKLOADS]
    workloads = [workload for workload in workloads if workload.device == options.device]
    picked = [workload for workload in workloads if _is_picked(workload, options)]
    if not picked:
        raise SystemExit(f"No workload matches. There are: {', '.join(workload.name for workload in workloads)}")
    for workload in picked:
        for variant, threads in _variants(workload, options):
            wants_floor = options.rounds and (options.peers is None or "floor" in options.peers)
            gemm = best_gemm(torch.device(variant.device), variant.dtype, threads) if wants_floor else None
            result = measure(variant, threads=threads, rounds=options.rounds, turn=RACE_TURN, memory=True, gemm=gemm)
            print(report.table(result) if options.rounds else f"{report.title(result)}: agrees", flush=True)
            yield result


def _sweep(options: Namespace) -> Iterator[Result]:
    for name, module in OPERATORS.items():
        if module.random_shape is None:
            continue
        for workload in sweep.sweep_workloads(name, module.random_shape, options.shapes, options.seed):
            for variant, threads in _variants(workload, options) if _is_picked(workload, options) else ():
                variant = replace(variant, peers=[EAGER])
                result = measure(variant, threads=threads, rounds=options.rounds, turn=SWEEP_TURN, memory=False)
                print(report.line(result) if options.rounds else f"{report.title(result)}: agrees", flush=True)
                yield result


def _growth(options: Namespace) -> Iterator[Result]:
    for name, module in OPERATORS.items():
        for pair in sweep.growth_workloads(name, module.GROWTH):
            if not _is_picked(pair[0], options):
                continue
            for variants in zip(*(_variants(workload, options) for workload in pair), strict=True):
                usual, large = (
                    measure(variant, threads=threads, rounds=options.rounds, turn=RACE_TURN, memory=True)
                    for variant, threads in variants
                )
                print(
                    sweep.growth_line(usual, large) if options.rounds else f"{report.title(large)}: agrees", flush=True
                )
                yield large


def run(options: Namespace) -> None:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("--device cuda: torch sees no GPU")
    print(report.hardware(options.device), end="\n\n", flush=True)
    command = _sweep if options.sweep else _growth if options.growth else _race
    try:
        results = list(command(options))
    except DisagreementError as error:
        raise SystemExit(str(error)) from None
    if not results:
        raise SystemExit("No case matches. They are named like gru-07-train.")
    if options.sweep and options.rounds:
        print(f"\n{sweep.sweep_summary(results)}")
    if options.chart and options.rounds:
        chart.draw(results, options.chart)

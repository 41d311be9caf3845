"""The CPU's instruction sets, which the build compiles for and the loader chooses among. Lists put the best first."""

import os
import platform

import torch

BASELINE = "baseline"


def buildable() -> list[str]:
    return ["avx512", "avx2", BASELINE] if platform.machine() == "x86_64" else [BASELINE]


def runnable() -> list[str]:
    """ATEN_CPU_CAPABILITY holds these back along with torch's own kernels."""
    return buildable()[{"AVX512": 0, "AVX2": 1}.get(torch.backends.cpu.get_cpu_capability(), -1) :]


def chosen() -> str:
    name = os.environ.get("FUSEDOPS_CPU_ISA", "").strip().lower() or runnable()[0]
    if name not in runnable():
        raise ValueError(f"FUSEDOPS_CPU_ISA is {name!r}, but this machine can run only {', '.join(runnable())}")
    return name


def named_for(name: str, instruction_set: str) -> str:
    """The file name of a library's build for that set: _C.abi3.so has _C_avx2.abi3.so beside it."""
    stem, dot, suffixes = name.partition(".")
    return name if instruction_set == BASELINE else f"{stem}_{instruction_set}{dot}{suffixes}"

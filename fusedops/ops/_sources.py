"""The back ends, and what each built-in operator's library is made from on each.

An operator has one library for each back end, so no inline function is ever compiled for two instruction sets in one
binary, and C++ needs no dispatch.
"""

import os
import platform
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from fusedops.build import gpus
from fusedops.build.recipe import Recipe

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the sources inside the package.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
PREBUILT = _PACKAGE / "ops" / "prebuilt"
OLDEST_GPU = 7.5  # the oldest that CUDA 13 supports
OLDEST_GPU_FOR_HALF_TYPES = 8.0  # the first with bfloat16, and with the tensor cores that attention uses
# Three units of similar size: the GEMM, the operator's kernels and the host code.
_UNITS = (CSRC / "cpu" / "common", CSRC / "cpu", CSRC / "ops")


class Gpu(NamedTuple):
    name: str
    capability: float


@dataclass(frozen=True)
class Backend:
    """`device` picks the kernels. The tests' emulator is a subclass that builds the CUDA ones for CPU tensors."""

    name: str
    device: str
    cflags: tuple[str, ...] = ()
    cuda_cflags: tuple[str, ...] = ()
    ldflags: tuple[str, ...] = ()

    @property
    def tensor_device(self) -> str:
        return self.device

    def gpus(self) -> dict[torch.device, Gpu]:
        indices = range(torch.cuda.device_count() if self.device == "cuda" else 0)
        found = {torch.device("cuda", index): torch.cuda.get_device_properties(index) for index in indices}
        return {device: Gpu(gpu.name, float(f"{gpu.major}.{gpu.minor}")) for device, gpu in found.items()}

    def recipe(self, name: str, sources: tuple[Path, ...]) -> Recipe:
        return Recipe(name, sources, self.cflags, self.cuda_cflags, self.ldflags, (CSRC,), OLDEST_GPU, _UNITS)


# The kernels unroll and vectorise by hand, so -O3 would only make them slower to compile.
_CPU_FLAGS = ("-O2", "-ftree-vectorize")
_AVX2_FLAGS = (*_CPU_FLAGS, "-mavx2", "-mfma", "-mf16c")
# No compiler emits a bfloat16 instruction unasked, and the kernels ask only on a CPU that has them.
_AVX512_FLAGS = (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16")
AVX512 = Backend("avx512", "cpu", ("-DFUSEDOPS_BACKEND_AVX512", *_AVX512_FLAGS))
AVX2 = Backend("avx2", "cpu", ("-DFUSEDOPS_BACKEND_AVX2", *_AVX2_FLAGS))
BASELINE = Backend("baseline", "cpu", ("-DFUSEDOPS_BACKEND_BASELINE", *_CPU_FLAGS))
CUDA = Backend("cuda", "cuda", ("-DFUSEDOPS_BACKEND_CUDA",), ("-DFUSEDOPS_BACKEND_CUDA",))


def buildable_cpu_backends() -> list[Backend]:
    """Best first."""
    return [AVX512, AVX2, BASELINE] if platform.machine() == "x86_64" else [BASELINE]


def runnable_cpu_backends() -> list[Backend]:
    """Best first. ATEN_CPU_CAPABILITY holds these back along with torch's own kernels."""
    best = {"AVX512": 0, "AVX2": 1}.get(torch.backends.cpu.get_cpu_capability(), -1)
    return buildable_cpu_backends()[best:]


def default_backend(device_type: str) -> Backend:
    if device_type == "cuda":
        return CUDA
    runnable = {backend.name: backend for backend in runnable_cpu_backends()}
    chosen = os.environ.get("FUSEDOPS_CPU_ISA", "").strip().lower() or next(iter(runnable))
    if chosen not in runnable:
        raise ValueError(f"FUSEDOPS_CPU_ISA is {chosen!r}, but this machine can run only {', '.join(runnable)}")
    return runnable[chosen]


def operator_names() -> list[str]:
    return sorted(path.parent.name for path in _PACKAGE.glob("ops/*/manifest.json"))


def manifest_path(operator: str) -> Path:
    return _PACKAGE / "ops" / operator / "manifest.json"


def recipe_for(operator: str, backend: Backend) -> Recipe:
    """Host files named *_cpu.cpp or *_cuda.cpp are for that device alone."""
    other_device = "_cuda" if backend.device == "cpu" else "_cpu"
    sources = [
        path
        for part in (backend.device, "ops")
        for folder in ("common", operator)
        for path in sorted((CSRC / part / folder).glob("*"))
        if path.suffix in (".cpp", ".cu") and not (part == "ops" and path.stem.endswith(other_device))
    ]
    return backend.recipe(f"fusedops_{operator}_{backend.name}", tuple(sources))


def prebuilt_name(operator: str, backend: Backend) -> str:
    return f"{operator}_{gpus.build_tag(OLDEST_GPU) if backend == CUDA else backend.name}"


def find_prebuilt(operator: str, backend: Backend) -> Path | None:
    """The wheel's library, if it has one that can run here."""
    if backend == CUDA:
        return next((path for path in PREBUILT.glob(f"{operator}_cuda*.so") if gpus.can_run(path.name)), None)
    path = PREBUILT / f"{prebuilt_name(operator, backend)}.abi3.so"
    return path if backend in buildable_cpu_backends() and path.is_file() else None

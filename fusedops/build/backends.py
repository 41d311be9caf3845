"""The back ends: the CPU's instruction sets, and CUDA.

A library serves one instruction set, so no inline function is ever compiled for two in one binary, and C++ needs no
dispatch.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from fusedops import _instruction_sets
from fusedops.build.recipe import Recipe

OLDEST_GPU = 7.5  # the oldest that CUDA 13 supports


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

    def can_be_opened(self) -> bool:
        """Opening a library runs some of its code."""
        return self.name not in _instruction_sets.buildable() or self.name in _instruction_sets.runnable()

    def recipe(self, name: str, sources: tuple[Path, ...]) -> Recipe:
        """For kernels that are unrolled and vectorised by hand, which -O3 would only make slower to compile."""
        optimisation = ("-O2", "-ftree-vectorize") if self.device == "cpu" else ()
        # Host code that serves either device attaches its kernels with .FUSEDOPS_DEVICE<function>().
        cflags = (*optimisation, f"-DFUSEDOPS_DEVICE={self.device.title()}", *self.cflags)
        return Recipe(name, sources, cflags, self.cuda_cflags, self.ldflags, oldest_gpu=OLDEST_GPU, backend=self)

    def sources_in(self, folder: Path) -> list[Path]:
        """Files named *_cpu.cpp are for that device alone, as *_cuda.cpp and *.cu are for theirs."""
        others = ("_cuda.cpp", ".cu") if self.device == "cpu" else ("_cpu.cpp",)
        sources = (path for path in sorted(folder.glob("*")) if path.suffix in (".cpp", ".cu"))
        return [path for path in sources if not path.name.endswith(others)]


_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
# No compiler emits a bfloat16 instruction unasked, and the kernels ask only on a CPU that has them.
_AVX512_FLAGS = (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16")
AVX512 = Backend("avx512", "cpu", ("-DFUSEDOPS_BACKEND_AVX512", *_AVX512_FLAGS))
# With its generic tuning gcc copies a struct of vectors 16 bytes at a time, and the wide load that follows stalls.
AVX2 = Backend("avx2", "cpu", ("-DFUSEDOPS_BACKEND_AVX2", *_AVX2_FLAGS, "-mtune=skylake-avx512"))
BASELINE = Backend("baseline", "cpu")
CUDA = Backend("cuda", "cuda", ("-DFUSEDOPS_BACKEND_CUDA",), ("-DFUSEDOPS_BACKEND_CUDA",))
_CPU_BACKENDS = {backend.name: backend for backend in (AVX512, AVX2, BASELINE)}


def buildable_cpu_backends() -> list[Backend]:
    """Best first."""
    return [_CPU_BACKENDS[name] for name in _instruction_sets.buildable()]


def runnable_cpu_backends() -> list[Backend]:
    """Best first."""
    return [_CPU_BACKENDS[name] for name in _instruction_sets.runnable()]


def default_backend(device_type: str) -> Backend:
    return CUDA if device_type == "cuda" else _CPU_BACKENDS[_instruction_sets.chosen()]

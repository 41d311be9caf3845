"""Decides whether .cu sources are built, and finds nvcc."""

import os
import shutil
from pathlib import Path

import torch

from fusedops.build.errors import BuildError


def is_wanted() -> bool:
    return torch.version.cuda is not None and (
        bool(os.environ.get("TORCH_CUDA_ARCH_LIST")) or torch.cuda.is_available()
    )


def architectures() -> str:
    """In the form of TORCH_CUDA_ARCH_LIST."""
    if listed := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return listed
    capabilities = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    return ";".join(f"{major}.{minor}" for major, minor in sorted(capabilities))


def find_home() -> Path:
    """The toolkit's folder. torch would take the parent of a linked or wrapped nvcc for it."""
    nvcc = shutil.which("nvcc")
    candidates = [
        os.environ.get("CUDA_HOME"),
        os.environ.get("CUDA_PATH"),
        nvcc and Path(nvcc).resolve().parent.parent,
        "/usr/local/cuda",
    ]
    for home in map(Path, filter(None, candidates)):
        if (home / "bin" / "nvcc").is_file() and (home / "include" / "cuda_runtime.h").is_file():
            return home
    raise BuildError(f"nvcc was not found. Install the CUDA toolkit {torch.version.cuda}, or set CUDA_HOME to it.")

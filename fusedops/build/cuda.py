"""Decides whether .cu sources are built, and finds the CUDA toolkit without starting nvcc."""

import functools
import importlib.metadata
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from fusedops.build import gpus
from fusedops.build.errors import BuildError

# From this release on, NVIDIA's PyPI packages hold the whole compiler.
_FIRST_MAJOR_ON_PYPI = 13


def is_wanted() -> bool:
    return torch.version.cuda is not None and bool(gpus.listed() or torch.cuda.is_available())


def find_home() -> Path:
    """The first toolkit of torch's major CUDA version. With another, a library would need a second CUDA runtime."""
    major = gpus.torch_major()
    others: dict[str, None] = {}
    for home in _candidate_homes():
        header = home / "include" / "cuda_runtime_api.h"
        if (home / "bin" / "nvcc").is_file() and header.is_file():
            version = re.search(rb"#define CUDART_VERSION\s+(\d+)", header.read_bytes())
            found = int(version[1]) // 1000 if version else major
            if found == major or torch.version.cuda is None:
                return home
            others[f" The one in {home} is for CUDA {found}."] = None
    toolkit = f"the CUDA toolkit {torch.version.cuda or ''}".rstrip()
    if 0 < major < _FIRST_MAJOR_ON_PYPI:
        advice = f"Install {toolkit}"
    else:
        release = torch.version.cuda or _FIRST_MAJOR_ON_PYPI
        advice = f"Run `pip install 'cuda-toolkit[nvcc,cccl,nvvm,crt]=={release}.*'`, or install {toolkit}"
    raise BuildError(
        f"nvcc, the CUDA compiler, was not found{f' for CUDA {major}' * bool(major)}.{''.join(others)} {advice} and "
        "set CUDA_HOME to its folder."
    )


def find_nvcc() -> Path:
    return find_home() / "bin" / "nvcc"


def link_environment() -> dict[str, str]:
    """torch links with -lcudart, but a toolkit from PyPI has the runtime only under its versioned name."""
    libraries = find_home() / "lib"
    versioned = sorted(libraries.glob("libcudart.so.*"))
    if not versioned or (libraries / "libcudart.so").exists():
        return {}
    folders = [_folder_with_link(versioned[0]).name, os.environ.get("LIBRARY_PATH")]
    return {"LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


@functools.cache
def _folder_with_link(library: Path) -> "tempfile.TemporaryDirectory[str]":
    folder = tempfile.TemporaryDirectory(prefix="fusedops-")
    Path(folder.name, "libcudart.so").symlink_to(library)
    return folder


def _candidate_homes() -> Iterator[Path]:
    yield from (Path(home) for variable in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(variable)))
    # One that was installed beside torch is the release that torch was built with.
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        yield from (Path(file.locate()).parent.parent for file in package.files or () if file.name == "nvcc")
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parent.parent
    yield Path("/usr/local/cuda")
    yield from sorted(Path("/usr/local").glob("cuda-*"), reverse=True)

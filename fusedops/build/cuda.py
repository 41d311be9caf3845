"""Decides whether .cu sources are built and for which GPUs, and finds the CUDA toolkit without starting nvcc."""

import functools
import importlib.metadata
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from fusedops.build.errors import BuildError

# From this release on, NVIDIA's PyPI packages hold the whole compiler.
_FIRST_MAJOR_ON_PYPI = 13


def is_wanted() -> bool:
    return torch.version.cuda is not None and bool(_listed_architectures() or torch.cuda.is_available())


def architecture_flags(oldest: float = 0) -> list[str]:
    """For TORCH_CUDA_ARCH_LIST, or else the visible GPUs, less those of a compute capability below `oldest`.

    torch would add these itself, but not if any other flag contains "arch", as a path through "research" does.
    """
    if torch.version.hip:
        raise BuildError("this torch is built for AMD's ROCm, and CUDA kernels need an NVIDIA GPU")
    names = _listed_architectures() or [f"{major}.{minor}" for major, minor in _capabilities()]
    if not names:
        raise BuildError("there is no GPU to compile for: set TORCH_CUDA_ARCH_LIST, such as to '8.0;9.0'")
    flags: set[str] = set()
    for name in names:
        if not (match := re.fullmatch(r"(\d+\.\d)([af]?)(\+PTX)?", name)):
            raise BuildError(f"TORCH_CUDA_ARCH_LIST must hold compute capabilities such as '8.0;9.0+PTX', got {name!r}")
        if float(match[1]) >= oldest:
            target = match[1].replace(".", "") + match[2]
            kinds = ["sm", "compute"] if match[3] else ["sm"]
            flags.update(f"-gencode=arch=compute_{target},code={kind}_{target}" for kind in kinds)
    if not flags:
        raise BuildError(f"these kernels need a GPU of compute capability {oldest} or more, got {', '.join(names)}")
    return sorted(flags)


def build_tag(oldest: float) -> str:
    """What a library built here can run on, for its file name: "cuda13_sm_80_sm_90"."""
    return "_".join([f"cuda{_torch_major()}", *(flag.rpartition("=")[2] for flag in architecture_flags(oldest))])


def can_run(tag: str) -> bool:
    """Whether a library with this `build_tag` has torch's CUDA runtime, and code for every visible GPU.

    Machine code also runs on later GPUs of its major version, and PTX on all later ones, unless it has a suffix.
    """
    targets = re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", tag)

    def serves(gpu: tuple[int, int], kind: str, major: str, minor: str, suffix: str) -> bool:
        target = int(major), int(minor)
        if suffix == "a":
            return gpu == target
        return gpu >= target and (gpu[0] == target[0] or (kind == "compute" and not suffix))

    covered = all(any(serves(gpu, *target) for target in targets) for gpu in _capabilities())
    return covered and f"cuda{_torch_major()}_" in tag


def find_home() -> Path:
    """The first toolkit of torch's major CUDA version. With another, a library would need a second CUDA runtime."""
    major = _torch_major()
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
        advice = f"Run `pip install 'cuda-toolkit[nvcc,cccl]=={major or _FIRST_MAJOR_ON_PYPI}.*'`, or install {toolkit}"
    raise BuildError(
        f"nvcc, the CUDA compiler, was not found{f' for CUDA {major}' * bool(major)}.{''.join(others)} {advice} and "
        "set CUDA_HOME to its folder."
    )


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


def _torch_major() -> int:
    return int((torch.version.cuda or "0").partition(".")[0])


def _capabilities() -> list[tuple[int, int]]:
    return [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]


def _listed_architectures() -> list[str]:
    return [name for name in os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split() if name != "native"]


def _candidate_homes() -> Iterator[Path]:
    yield from (Path(home) for variable in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(variable)))
    # One that was installed beside torch is the release that torch was built with.
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc"):
        yield from (Path(file.locate()).parent.parent for file in package.files or () if file.name == "nvcc")
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parent.parent
    yield Path("/usr/local/cuda")
    yield from sorted(Path("/usr/local").glob("cuda-*"), reverse=True)

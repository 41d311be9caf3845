"""What each built-in operator's library is made from, on each back end."""

import dataclasses
from pathlib import Path

from fusedops import _instruction_sets
from fusedops.build import gpus
from fusedops.build.backends import (
    AVX2,
    CUDA,
    OLDEST_GPU,
    Backend,
    Gpu,
    buildable_cpu_backends,
    default_backend,
    runnable_cpu_backends,
)
from fusedops.build.recipe import Recipe

__all__ = ["AVX2", "CUDA", "OLDEST_GPU", "Backend", "Gpu", "default_backend", "runnable_cpu_backends"]

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the sources inside the package.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
PREBUILT = _PACKAGE / "ops" / "prebuilt"
OLDEST_GPU_FOR_HALF_TYPES = 8.0  # the first with bfloat16, and with the tensor cores that attention uses


def operator_names() -> list[str]:
    return sorted(path.parent.name for path in _PACKAGE.glob("ops/*/manifest.json"))


def manifest_path(operator: str) -> Path:
    return _PACKAGE / "ops" / operator / "manifest.json"


def recipe_for(operator: str, backend: Backend) -> Recipe:
    """Two units: the operator's kernels, and its host code."""
    folders = (CSRC / backend.device / operator, CSRC / "ops" / operator)
    sources = tuple(source for folder in folders for source in backend.sources_in(folder))
    recipe = backend.recipe(f"fusedops_{operator}_{backend.name}", sources)
    return dataclasses.replace(recipe, include_paths=(CSRC,), together=folders)


def prebuilt_name(operator: str, backend: Backend) -> str:
    if backend == CUDA:
        return f"{operator}_{gpus.build_tag(OLDEST_GPU)}"
    return _instruction_sets.named_for(operator, backend.name)


def find_prebuilt(operator: str, backend: Backend) -> Path | None:
    """The wheel's library, if it has one that can run here."""
    if backend == CUDA:
        return next((path for path in PREBUILT.glob(f"{operator}_cuda*.so") if gpus.can_run(path.name)), None)
    path = PREBUILT / f"{prebuilt_name(operator, backend)}.abi3.so"
    return path if backend in buildable_cpu_backends() and path.is_file() else None

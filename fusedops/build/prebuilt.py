"""The names of a wheel's libraries where each serves one back end, and the search for one that can run here."""

from pathlib import Path

from fusedops import _instruction_sets
from fusedops.build import gpus
from fusedops.build.backends import CUDA, OLDEST_GPU, Backend, buildable_cpu_backends

SUFFIX = ".abi3.so"


def module_name(stem: str, backend: Backend) -> str:
    if backend == CUDA:
        return f"{stem}_{gpus.build_tag(OLDEST_GPU)}"
    return _instruction_sets.named_for(stem, backend.name)


def find(folder: Path, stem: str, backend: Backend) -> Path | None:
    if backend == CUDA:
        return next((path for path in folder.glob(f"{stem}_cuda*.so") if gpus.can_run(path.name)), None)
    path = folder / (module_name(stem, backend) + SUFFIX)
    return path if backend in buildable_cpu_backends() and path.is_file() else None

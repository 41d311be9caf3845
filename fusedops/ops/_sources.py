"""What each built-in operator's library is made from, on each back end."""

import dataclasses
from pathlib import Path

from fusedops.build import prebuilt
from fusedops.build.backends import Backend
from fusedops.build.recipe import Recipe

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the sources inside the package.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
PREBUILT = _PACKAGE / "ops" / "prebuilt"
OLDEST_GPU_FOR_HALF_TYPES = 8.0  # the first with bfloat16, and with the tensor cores that attention uses
# Every operator reaches all but the last two, which are small.
_CPU_PARTS = ("gemm", "host", "micro_kernel", "pack", "threads", "norm", "random")
_SHARED_CORES = {"gate_attention": ("attention",), "sdpa": ("attention",)}
_SHARED_CORES |= dict.fromkeys(("gru", "lstm", "rnn"), ("recurrent",))


def operator_names(device: str = "cpu") -> list[str]:
    """Of those with kernels for `device`. All have them for the CPU."""
    names = sorted(path.parent.name for path in _PACKAGE.glob("ops/*/manifest.json"))
    return names if device == "cpu" else [name for name in names if (CSRC / device / name).is_dir()]


def manifest_path(operator: str) -> Path:
    return _PACKAGE / "ops" / operator / "manifest.json"


def recipe_for(operator: str, backend: Backend) -> Recipe:
    """Two units: the kernels, and the host code."""
    names = (operator, *_SHARED_CORES.get(operator, ()))
    folders = tuple(CSRC / side / name for name in names for side in (backend.device, "ops"))
    sources = tuple(source for folder in folders for source in backend.sources_in(folder))
    recipe = backend.recipe(f"fusedops_{operator}_{backend.name}", sources)
    together, parts = (CSRC / backend.device, CSRC / "ops"), _CPU_PARTS if backend.device == "cpu" else ()
    return dataclasses.replace(recipe, include_paths=(CSRC,), together=together, expected_parts=parts)


def find_prebuilt(operator: str, backend: Backend) -> Path | None:
    """The wheel's library, if it has one that can run here."""
    return prebuilt.find(PREBUILT, operator, backend)

"""What to build, and the flags that every plugin is built with."""

import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fusedops.build import cuda, gpus
from fusedops.build.errors import BuildError

if TYPE_CHECKING:
    from fusedops.build.backends import Backend

PathLike = str | os.PathLike[str]

INCLUDE_DIR = Path(__file__).resolve().parent.parent / "include"
CPP_SUFFIXES = (".cpp", ".cc", ".cxx", ".C")
# A library's name is part of file names, which hold 255 bytes.
MAX_NAME_LENGTH = 128
_ARCHITECTURE_OPTIONS = ("-arch", "-gencode", "--gpu-architecture", "--generate-code")


@dataclass(frozen=True)
class Recipe:
    """Each flag is one argument. `oldest_gpu` is a compute capability.

    The C++ sources under each folder of `together` are compiled as one unit, so their headers are parsed only once.
    The toolkit's parts are those of `backend`. A wheel's library is not built `to_run_here`.
    """

    name: str
    sources: tuple[Path, ...]
    cflags: tuple[str, ...] = ()
    cuda_cflags: tuple[str, ...] = ()
    ldflags: tuple[str, ...] = ()
    include_paths: tuple[Path, ...] = ()
    oldest_gpu: float = 0
    together: tuple[Path, ...] = ()
    expected_parts: tuple[str, ...] = ()  # compiled beside the sources; only those that are called get linked
    backend: "Backend | None" = None
    to_run_here: bool = True
    # cuda_pass.py explains these: the sources that nvcc compiles as well, and whether this is that second pass.
    cuda_pass: tuple[Path, ...] = ()
    all_through_nvcc: bool = False

    def __post_init__(self) -> None:
        check_library_name(self.name)
        if not self.sources:
            raise BuildError(f"{self.name}: there is no source to compile")

    @property
    def uses_nvcc(self) -> bool:
        """Or links objects that may come from it."""
        on_gpu = self.backend is not None and self.backend.tensor_device == "cuda"
        return on_gpu or bool(self.cuda_pass) or any(map(self.is_for_nvcc, self.sources))

    def is_for_nvcc(self, source: Path) -> bool:
        return self.all_through_nvcc or source.suffix == ".cu"

    def units(self) -> list[list[Path]]:
        groups: dict[Path, list[Path]] = {}
        for source in self.sources:
            folders = filter(source.is_relative_to, () if source.suffix == ".cu" else self.together)
            groups.setdefault(next(folders, source), []).append(source)
        return list(groups.values())

    def _shared_flags(self) -> list[str]:
        return [
            "-O3",
            "-std=c++20",  # torch 2.11 would choose C++17, in which a FUSEDOPS_FUNCTION cannot be written
            "-DTORCH_TARGET_VERSION=0x020B000000000000",
            f"-DFUSEDOPS_LIBRARY_NAME=library_{self.name}",  # prefixed, since a name such as `linux` is a macro
            *(["-DUSE_CUDA"] if self.uses_nvcc else []),
            *(f"-I{path}" for path in (INCLUDE_DIR, *self.include_paths)),
        ]

    # Hidden visibility keeps each plugin's registry, and its kernels of the same name, to itself.
    def compiler_flags(self) -> list[str]:
        return [*self._shared_flags(), "-fvisibility=hidden", "-fvisibility-inlines-hidden", *self.cflags]

    def gpu_targets(self) -> list[gpus.Target]:
        chosen = any(flag.startswith(_ARCHITECTURE_OPTIONS) for flag in self.cuda_cflags)
        return gpus.targets(self.oldest_gpu, to_run_here=self.to_run_here) if self.uses_nvcc and not chosen else []

    def nvcc_flags(self) -> list[str]:
        """Starts nvcc, to ask which GPUs it knows."""
        wanted = self.gpu_targets()
        targets = gpus.nvcc_flags(wanted, cuda.find_nvcc()) if wanted else []
        return [*self._shared_flags(), "-Xcompiler=-fvisibility=hidden", *targets, *self.cuda_cflags]

    # --as-needed drops libtorch_python, which would tie the library to one Python.
    def linker_flags(self) -> list[str]:
        return [*self.ldflags, *(["-Wl,--as-needed"] if sys.platform == "linux" else [])]


def check_library_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"{name[:200]!r} is not a valid library name: use up to {MAX_NAME_LENGTH} ASCII letters, digits and "
            "underscores, starting with a letter"
        )


def as_paths(paths: PathLike | Iterable[PathLike] | None) -> tuple[Path, ...]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths or ()
    return tuple(dict.fromkeys(Path(path).expanduser().resolve() for path in listed))


def as_flags(flags: Iterable[str] | None, argument: str) -> tuple[str, ...]:
    if isinstance(flags, str):
        raise TypeError(f"{argument} must be a list of flags, got the string {flags!r}")
    return tuple(flags or ())


def check_sources(sources: Iterable[Path]) -> None:
    for source in sources:
        if not source.is_file():
            raise BuildError(f"the source {source} {'is not a file' if source.exists() else 'does not exist'}")
        if not os.access(source, os.R_OK):
            raise BuildError(f"the source {source} may not be read by this user")
        if source.suffix not in (*CPP_SUFFIXES, ".cu") and source.suffix.lower() not in CPP_SUFFIXES:
            raise BuildError(f"the source {source} must end in {', '.join(CPP_SUFFIXES)} or .cu")

"""One build, in an empty folder: torch.utils.cpp_extension writes its commands, and ninja runs them."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from fusedops._forking import no_fork
from fusedops._linking import link
from fusedops.build import cuda, missing_return, ninja, toolchain, unknown_functions
from fusedops.build.errors import MOVE_THE_CACHE, BuildError
from fusedops.build.progress import Progress
from fusedops.build.recipe import Recipe

# By what the compiler or the dynamic linker says when the fault is the file system's.
_ADVICE = {
    "No space left|Disk quota exceeded": "A disk is full. Free some space, or set FUSEDOPS_CACHE_DIR and TMPDIR.",
    "failed to map segment": f"The cache may be on a file system mounted noexec. {MOVE_THE_CACHE}",
    "undefined symbol: __asan": "Start Python with AddressSanitizer's runtime in LD_PRELOAD: see docs/debugging.md.",
}
# The linker reads further objects' paths from this file, since they are known only once the sources are compiled.
_MORE_OBJECTS = "more_objects"
_SYSTEM_FOLDERS = (Path("/usr/include"), Path("/usr/lib"))


class Compiled(NamedTuple):
    path: Path
    inputs: set[Path]  # the sources and headers that it was made from, apart from torch's and the system's


class Build:
    def __init__(self, recipe: Recipe, folder: Path, verbose: bool, progress: Progress) -> None:
        if forbidden := re.search(r"[$:|\n]", str(folder)):
            raise BuildError(f"ninja cannot build in {folder}, which contains {forbidden[0]!r}: set FUSEDOPS_CACHE_DIR")
        self._recipe = recipe
        self._folder = folder
        self._verbose = verbose
        self._progress = progress
        self._units = write_units(recipe, folder)
        self._environment = _write_commands(recipe, self._units, folder, verbose)

    def compile(self, what: str, meanwhile: Callable[[], None] | None = None) -> list[Compiled]:
        """An object for each of the recipe's units."""
        names = [unit.stem + (".cuda.o" if unit.suffix == ".cu" else ".o") for unit in self._units]
        log = self._run(names, lambda done: f"compiling {what}, {done} of {len(names)} done", meanwhile)
        missing_return.check_log(self._recipe.name, log)
        return [Compiled(self._folder / name, self._inputs(name)) for name in names]

    def link(self, more_objects: list[Path]) -> Path:
        for index, path in enumerate(more_objects):
            shutil.copyfile(path, self._folder / f"part{index}.o")
        (self._folder / _MORE_OBJECTS).write_text("".join(f"part{index}.o\n" for index in range(len(more_objects))))
        self._run([], lambda done: "linking")
        (library,) = self._folder.glob("plugin*.so")
        return library

    def check_symbols(self, library: Path) -> None:
        """Only opening a library finds an undefined one. Debuggers will know it by this path, so it must last."""
        try:
            if self._recipe.backend is None or self._recipe.backend.can_be_opened():
                link(library)
        except OSError as error:
            library.unlink()
            _fail(self._recipe, str(error).removeprefix(f"{library}: "))

    def _run(self, targets: list[str], stage: Callable[[int], str], meanwhile: Callable[[], None] | None = None) -> str:
        def report(done: int) -> None:
            self._progress.show(stage(done))

        succeeded, log = ninja.run(self._folder, targets, self._environment, self._verbose, report, meanwhile)
        if not succeeded:
            _fail(self._recipe, unknown_functions.explain(log) or log)
        return log

    def _inputs(self, target: str) -> set[Path]:
        # nvcc lists system headers too.
        ignored = (self._folder.resolve(), Path(torch.__file__).resolve().parent, *_SYSTEM_FOLDERS)
        read = ninja.included_files(self._folder, target)
        return {path for path in read if not any(map(path.is_relative_to, ignored))}


def write_units(recipe: Recipe, folder: Path) -> list[Path]:
    """Files that only include the sources: ninja then never sees their paths, and equal file names do not clash."""
    for source in recipe.sources:
        if forbidden := re.search(r'["\n\r]', str(source)):
            raise BuildError(f"the compiler cannot include {str(source)!r}, whose path contains {forbidden[0]!r}")
    units = []
    for index, sources in enumerate(recipe.units()):
        units.append(folder / f"unit{index}{'.cu' if recipe.is_for_nvcc(sources[0]) else '.cpp'}")
        units[-1].write_bytes(b"".join(b'#include "' + os.fsencode(source) + b'"\n' for source in sources))
    return units


class _Written(Exception):
    """Stops cpp_extension before it runs ninja, which it would leave running if interrupted."""


def _stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Written


def _write_paths(path: str, text: str) -> None:
    """cpp_extension writes in the locale's encoding, which cannot spell every path."""
    Path(path).write_bytes(os.fsencode(text))


def _write_commands(recipe: Recipe, units: list[Path], folder: Path, verbose: bool) -> dict[str, str]:
    """Writes build.ninja, and returns the environment to run it in."""
    # cpp_extension is configured through globals and the environment.
    with no_fork:
        cpp_extension = toolchain.cpp_extension()
        variables = {"PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(toolchain.find_ninja().parent)])}
        if re.search(r"lib\w*san\.so|libclang_rt", os.environ.get("LD_PRELOAD", "")):
            variables["LD_PRELOAD"] = ""  # it is there for the plugin, and would slow the compiler or fail it for leaks
        overrides = {
            "TORCH_LIB_PATH": ninja.quoted([cpp_extension.TORCH_LIB_PATH])[0],  # it goes into a command as it is
            "_maybe_write": _write_paths,
            "_run_ninja_build": _stop,
        }
        if recipe.uses_nvcc:
            variables |= cuda.link_environment()
            overrides["CUDA_HOME"] = str(cuda.find_home())
        flags = [ninja.quoted(each) for each in (recipe.compiler_flags(), recipe.nvcc_flags(), recipe.linker_flags())]
        try:
            with _overridden(os.environ, variables), _overridden(vars(cpp_extension), overrides), suppress(_Written):
                cpp_extension.load(
                    "plugin",
                    [str(unit) for unit in units],
                    extra_cflags=flags[0],
                    extra_cuda_cflags=flags[1],
                    extra_ldflags=[f"@{_MORE_OBJECTS}", *flags[2]],
                    with_cuda=recipe.uses_nvcc,
                    build_directory=str(folder),
                    verbose=verbose,
                    is_python_module=False,
                )
        except (RuntimeError, OSError, UnicodeError, subprocess.CalledProcessError) as error:
            _fail(recipe, str(error))
        # The log is searched for English words.
        return {**os.environ, **variables, "LANGUAGE": "en"}


@contextmanager
def _overridden(settings: MutableMapping[str, Any], overrides: dict[str, Any]) -> Iterator[None]:
    previous = {name: settings[name] for name in overrides if name in settings}
    settings.update(overrides)
    try:
        yield
    finally:
        settings.update(previous)
        for name in overrides.keys() - previous.keys():
            del settings[name]


def _fail(recipe: Recipe, log: str) -> NoReturn:
    advice = [text for symptom, text in _ADVICE.items() if re.search(symptom, log)]
    raise BuildError("\n".join([f"{recipe.name} failed to build:", log, *advice])) from None

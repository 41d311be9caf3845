"""One build, in an empty folder: torch.utils.cpp_extension writes its commands, and ninja runs them."""

import os
import re
import subprocess
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch

from fusedops._forking import no_fork
from fusedops._linking import link
from fusedops.build import cuda, missing_return, ninja, toolchain
from fusedops.build.errors import MOVE_THE_CACHE, BuildError
from fusedops.build.recipe import Recipe

# By what the compiler or the dynamic linker says when the fault is the file system's.
_ADVICE = {
    "No space left|Disk quota exceeded": "A disk is full. Free some space, or set FUSEDOPS_CACHE_DIR and TMPDIR.",
    "failed to map segment": f"The cache may be on a file system mounted noexec. {MOVE_THE_CACHE}",
}


def compile_library(recipe: Recipe, folder: Path, verbose: bool) -> tuple[Path, list[Path]]:
    """Returns the library, and the sources and headers that it was made from, apart from torch's and the system's."""
    if forbidden := re.search(r"[$:|\n]", str(folder)):
        raise BuildError(f"ninja cannot build in {folder}, which contains {forbidden[0]!r}: set FUSEDOPS_CACHE_DIR")
    succeeded, log = ninja.run(folder, _write_commands(recipe, folder, verbose), verbose)
    if not succeeded:
        _fail(recipe, log)
    missing_return.check_log(recipe.name, log)
    (library,) = folder.glob("plugin*.so")
    try:
        link(library)  # only this finds an undefined symbol
    except OSError as error:
        _fail(recipe, str(error).removeprefix(f"{library}: "))
    # nvcc lists system headers too.
    ignored = (folder.resolve(), Path(torch.__file__).resolve().parent, Path("/usr/include"), Path("/usr/lib"))
    return library, sorted(path for path in ninja.included_files(folder) if not any(map(path.is_relative_to, ignored)))


def write_units(recipe: Recipe, folder: Path) -> list[Path]:
    """Files that only include the sources: ninja then never sees their paths, and equal file names do not clash."""
    for source in recipe.sources:
        if forbidden := re.search(r'["\n\r]', str(source)):
            raise BuildError(f"the compiler cannot include {str(source)!r}, whose path contains {forbidden[0]!r}")
    units = []
    for index, sources in enumerate(recipe.units()):
        units.append(folder / f"unit{index}{'.cu' if sources[0].suffix == '.cu' else '.cpp'}")
        units[-1].write_bytes(b"".join(b'#include "' + os.fsencode(source) + b'"\n' for source in sources))
    return units


class _Written(Exception):
    """Stops cpp_extension before it runs ninja, which it would leave running if interrupted."""


def _stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise _Written


def _write_paths(path: str, text: str) -> None:
    """cpp_extension writes in the locale's encoding, which cannot spell every path."""
    Path(path).write_bytes(os.fsencode(text))


def _write_commands(recipe: Recipe, folder: Path, verbose: bool) -> dict[str, str]:
    """Writes build.ninja, and returns the environment to run it in."""
    units = write_units(recipe, folder)
    # cpp_extension is configured through globals and the environment.
    with no_fork:
        cpp_extension = toolchain.cpp_extension()
        variables = {"PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(toolchain.find_ninja().parent)])}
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
                    extra_ldflags=flags[2],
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

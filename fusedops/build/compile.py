"""One run of torch.utils.cpp_extension, in an empty folder."""

import os
import re
import shlex
import subprocess
import threading
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path

import torch

from fusedops.build import cuda, toolchain
from fusedops.build.errors import BuildError
from fusedops.build.recipe import Recipe

# cpp_extension is configured through globals and the environment.
_configuration_lock = threading.Lock()


def compile_library(recipe: Recipe, folder: Path, verbose: bool) -> tuple[Path, list[Path]]:
    """Returns the library, and the sources and headers that it was made from, apart from torch's and the system's."""
    from torch.utils import cpp_extension  # slow to import, and a warm load has no use for it

    if forbidden := re.search(r"[$:|\n]", str(folder)):
        raise BuildError(f"ninja cannot build in {folder}, which contains {forbidden[0]!r}: set FUSEDOPS_CACHE_DIR")
    units = write_units(recipe, folder)
    try:
        with configured(recipe):
            cpp_extension.load(
                "plugin",
                [str(unit) for unit in units],
                extra_cflags=ninja_quoted(recipe.compiler_flags()),
                extra_cuda_cflags=ninja_quoted(recipe.nvcc_flags()),
                extra_ldflags=ninja_quoted(recipe.linker_flags()),
                build_directory=str(folder),
                verbose=verbose,
                is_python_module=False,
            )
    except (RuntimeError, OSError, UnicodeDecodeError, subprocess.CalledProcessError) as error:
        raise BuildError(f"{recipe.name} failed to build:\n{_diagnostics(_log_of(error, recipe, folder))}") from None
    (library,) = folder.glob("plugin*.so")
    return library, _inputs(folder)


@contextmanager
def configured(recipe: Recipe) -> Iterator[None]:
    from torch.utils import cpp_extension

    environment = {"PATH": os.pathsep.join([os.environ.get("PATH", os.defpath), str(toolchain.find_ninja().parent)])}
    # cpp_extension writes this path into a command without quoting it.
    overrides = {"TORCH_LIB_PATH": ninja_quoted([cpp_extension.TORCH_LIB_PATH])[0]}
    if recipe.uses_nvcc:
        environment |= cuda.link_environment()
        overrides["CUDA_HOME"] = str(cuda.find_home())
    with _configuration_lock, _overridden(os.environ, environment), _overridden(vars(cpp_extension), overrides):
        yield


@contextmanager
def _overridden(settings: MutableMapping[str, str], overrides: dict[str, str]) -> Iterator[None]:
    previous = {name: settings[name] for name in overrides if name in settings}
    settings.update(overrides)
    try:
        yield
    finally:
        settings.update(previous)
        for name in overrides.keys() - previous.keys():
            del settings[name]


def ninja_quoted(flags: list[str]) -> list[str]:
    """cpp_extension pastes flags into a ninja file, whose commands go through a shell."""
    for flag in flags:
        if "\n" in flag:
            raise BuildError(f"the compiler flag {flag!r} contains a line break")
    return [shlex.quote(flag).replace("$", "$$") for flag in flags]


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


def _log_of(error: Exception, recipe: Recipe, folder: Path) -> str:
    cause = error.__context__
    if not isinstance(cause, subprocess.CalledProcessError):
        return str(cause if isinstance(cause, OSError) else error)
    output: bytes | None = cause.output
    if output is None:
        # A verbose build wrote it to the terminal, which a notebook does not show. Only what failed runs again.
        with configured(recipe):
            output = subprocess.run(cause.cmd, cwd=folder, capture_output=True, check=False).stdout
    return output.decode(errors="replace")


def _diagnostics(log: str) -> str:
    """The compiler's own words, without ninja's echo of each command line."""
    noise = r"Error building extension|\[\d+/\d+\] |FAILED: |ninja: build|In file included from \S*unit\d|.* -o unit\d"
    return "\n".join(line for line in log.splitlines() if not re.match(noise, line)) or log


def _inputs(folder: Path) -> list[Path]:
    listing = subprocess.run([toolchain.find_ninja(), "-t", "deps"], cwd=folder, capture_output=True, check=True).stdout
    paths = {(folder / os.fsdecode(line[4:])).resolve() for line in listing.splitlines() if line.startswith(b"    ")}
    # nvcc lists system headers too.
    ignored = (folder.resolve(), Path(torch.__file__).resolve().parent, Path("/usr/include"), Path("/usr/lib"))
    return sorted(path for path in paths if not any(map(path.is_relative_to, ignored)))

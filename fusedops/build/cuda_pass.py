"""Where there is a GPU, a C++ file of Maps and Scans is compiled a second time, by nvcc, for their CUDA kernels."""

import dataclasses
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from fusedops.build import cuda
from fusedops.build.errors import BuildError
from fusedops.build.recipe import Recipe

_HEADER = "fusedops/elementwise.h"
_INCLUDE = re.compile(rb'^(?:\xef\xbb\xbf)?[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)', re.MULTILINE)
# The host compiler gives every definition of the second pass to that file alone, so that none clashes with the first's.
_FLAGS = ("-DFUSEDOPS_CUDA_PASS", "-Xcompiler=-fwhole-program")


def added_to(recipe: Recipe) -> Recipe:
    folders = [*recipe.include_paths, *(Path(flag[2:]) for flag in _preprocessor_flags(recipe) if flag[1] == "I")]
    sources = tuple(path for path in recipe.sources if path.suffix != ".cu" and _includes_header(path, folders, set()))
    if not (sources and cuda.is_wanted()):
        return recipe
    try:
        cuda.find_home()
    except BuildError as error:
        warnings.warn(f"The Maps and Scans of {recipe.name} get CPU kernels only: {error}", stacklevel=4)
        return recipe
    return dataclasses.replace(recipe, cflags=(*recipe.cflags, "-DFUSEDOPS_HAS_CUDA_PASS"), cuda_pass=sources)


def recipe_for(caller: Recipe) -> Recipe:
    """It has no flag of an instruction set, so the builds of a wheel share its objects."""
    return Recipe(
        caller.name,
        caller.cuda_pass,
        cuda_cflags=(*_FLAGS, *_preprocessor_flags(caller), *caller.cuda_cflags),
        include_paths=caller.include_paths,
        to_run_here=caller.to_run_here,
        all_through_nvcc=True,
    )


def _preprocessor_flags(recipe: Recipe) -> list[str]:
    """The author's, so that both passes see one function. `-D NAME` becomes `-DNAME`."""
    flags = iter(recipe.cflags)
    joined = [flag + next(flags, "") if flag in ("-D", "-U", "-I") else flag for flag in flags]
    return [flag for flag in joined if re.match(r"-[DUI](?!FUSEDOPS_(BACKEND_|HAS_|CUDA_))", flag)]


def _includes_header(path: Path, folders: Sequence[Path], seen: set[Path]) -> bool:
    seen.add(path)
    names = [os.fsdecode(name) for name in _INCLUDE.findall(path.read_bytes())]
    included = ((folder / name).resolve() for name in names for folder in (path.parent, *folders))
    return _HEADER in names or any(
        _includes_header(each, folders, seen) for each in included if each not in seen and each.is_file()
    )

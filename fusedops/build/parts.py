"""The toolkit's compiled parts: a folder of fusedops/src each, linked into the libraries that call it.

They are linked statically, so a library stays one file that can be copied.
"""

import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

from fusedops.build.errors import BuildError
from fusedops.build.recipe import Recipe

SOURCE_DIR = Path(__file__).resolve().parent.parent / "src"


def named_in(objects: Iterable[Path]) -> set[str]:
    """FUSEDOPS_PART puts a part's name into the symbols that it defines."""
    found = (name.decode() for path in objects for name in re.findall(rb"fusedops_part_([a-z_]+)", path.read_bytes()))
    return {name for name in found if (SOURCE_DIR / name).is_dir()}


def recipe_for(parts: Iterable[str], caller: Recipe) -> Recipe | None:
    """Of the caller's own flags it takes only a sanitizer's, so that libraries of a back end can share the result."""
    backend = caller.backend
    if backend is None:
        raise BuildError(f"{caller.name} calls the toolkit, but is not built for one of its back ends")
    folders = tuple(SOURCE_DIR / part for part in sorted(parts))
    if not (sources := tuple(source for folder in folders for source in backend.sources_in(folder))):
        return None
    recipe = backend.recipe(f"fusedops_toolkit_{backend.name}", sources)
    sanitizers = [flag for flag in caller.cflags if flag.startswith(("-fsanitize", "-fno-sanitize"))]
    cflags = (*recipe.cflags, *sanitizers, *["-g"] * bool(sanitizers))
    return dataclasses.replace(recipe, cflags=cflags, together=folders, ldflags=(), to_run_here=caller.to_run_here)

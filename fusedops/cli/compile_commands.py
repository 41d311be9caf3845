"""`python -m fusedops compile-commands`. It compiles nothing, so it serves sources that do not build yet."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fusedops.build import BuildError, backends, cuda, toolchain
from fusedops.build.recipe import Recipe, as_paths, check_sources
from fusedops.build.user_recipe import for_backend


def run(sources: Sequence[Path], folders: Sequence[str], macros: Sequence[str]) -> None:
    paths = as_paths(sources)
    check_sources(paths)
    recipe = Recipe("plugin", paths, tuple(f"-D{macro}" for macro in macros), include_paths=as_paths(folders))
    database = Path("compile_commands.json").resolve()
    ours = [
        {"directory": str(database.parent), "file": str(path), "arguments": _command(recipe, path)} for path in paths
    ]
    entries = [*_entries_of_others(database, paths), *ours]
    database.write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")
    print(f"wrote {database}")


def _command(recipe: Recipe, source: Path) -> list[str]:
    if source.suffix == ".cu":
        # Editors know few of nvcc's own options, and none of those changes how a source reads.
        compiler, flags = "nvcc", [flag for flag in recipe.compiler_flags() if flag.startswith(("-I", "-D"))]
    else:
        compiler = str(toolchain.find_compiler())
        flags = for_backend(recipe, backends.default_backend("cpu")).compiler_flags()
    system = toolchain.cpp_extension().include_paths()
    with contextlib.suppress(BuildError):
        if recipe.uses_nvcc:
            system.append(str(cuda.find_home() / "include"))
        if source.suffix == ".cu":
            compiler = str(cuda.find_nvcc())
    return [
        compiler,
        "-std=c++20",
        *flags,
        *(word for path in system for word in ("-isystem", path)),
        "-c",
        str(source),
    ]


def _entries_of_others(database: Path, sources: Sequence[Path]) -> list[Any]:
    try:
        entries = json.loads(database.read_bytes().strip() or "[]") if database.exists() else []
        return [entry for entry in entries if Path(entry["directory"], entry["file"]).resolve() not in sources]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{database} is not a list of compile commands: mend or remove it") from None

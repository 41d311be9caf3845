"""The build cache.

Each recipe has a folder, <name>-<hash of sources, flags and tools>, holding:
    current.json    the library's file name, and a hash of each header that it included
    <hash>.so       never rewritten, since a process may have it open
    build-*/        one for each attempt, so what is left of a killed build cannot disturb the next
and a lock file beside it, which the kernel releases when its holder dies.
"""

import hashlib
import json
import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from filelock import FileLock

from fusedops.build import cuda, toolchain
from fusedops.build.compile import compile_library
from fusedops.build.errors import BuildError
from fusedops.build.recipe import Recipe

_ENTRY_PATTERN = "*-" + "[0-9a-f]" * 20


def cache_dir() -> Path:
    if chosen := os.environ.get("FUSEDOPS_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    default = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or default) / "fusedops"


def private_cache_dir() -> Path:
    """Whoever can write to the cache can run code as its user."""
    root = cache_dir()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = root.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o002:
            raise PermissionError("it belongs to another user, or anyone may write to it")
        if status.st_mode & 0o077:
            root.chmod(0o700)
    except OSError as error:
        raise BuildError(
            f"the cache folder {root} cannot be used: {error}. Set FUSEDOPS_CACHE_DIR to a folder of your own."
        ) from error
    return root


def entry_dir(name: str, *key: object) -> Path:
    return private_cache_dir() / f"{name}-{_digest(json.dumps(key, default=str).encode())}"


def entry_lock(entry: Path) -> FileLock:
    return FileLock(entry.with_suffix(".lock"))


def entries() -> Iterator[Path]:
    return (path for path in sorted(cache_dir().glob(_ENTRY_PATTERN)) if path.with_suffix(".lock").exists())


def clear() -> None:
    """Remove only what the cache made, after any build of it has ended."""
    for entry in entries():
        with entry_lock(entry):
            shutil.rmtree(entry)


def store_source(name: str, suffix: str, text: str) -> Path:
    content = text.encode()
    entry = entry_dir(f"{name}_source", _digest(content), suffix)
    path = entry / (name + suffix)
    with entry_lock(entry):
        if not path.exists():
            entry.mkdir(exist_ok=True)
            _write_whole(path, content)
    return path


def build(recipe: Recipe, *, verbose: bool = False, on_compile: Callable[[], None] | None = None) -> Path:
    """The library for `recipe`, compiled only if the cache has no current one."""
    started = time.time_ns()
    entry = entry_dir(recipe.name, *_key(recipe))
    if library := _current(entry):
        return library
    with entry_lock(entry):
        if library := _current(entry):
            return library
        if on_compile:
            on_compile()
        entry.mkdir(exist_ok=True)
        for abandoned in entry.glob("build-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="build-", dir=entry, ignore_cleanup_errors=True) as work:
            built, inputs = compile_library(recipe, Path(work), verbose)
            library = built.replace(entry / f"{_digest(built.read_bytes())}.so")
        hashes = {str(path): _digest(path.read_bytes()) for path in inputs}
        # A file saved while the compiler ran may not be what it read.
        if not any(started <= path.stat().st_mtime_ns <= time.time_ns() for path in inputs):
            _write_whole(entry / "current.json", json.dumps({"library": library.name, "inputs": hashes}).encode())
        return library


def _key(recipe: Recipe) -> list[object]:
    key: list[object] = [
        [(source, _digest(source.read_bytes())) for source in recipe.sources],
        recipe.compiler_flags(),
        recipe.linker_flags(),
        toolchain.identity(toolchain.find_compiler()),
        [os.environ.get(variable) for variable in ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")],
        torch.__version__,
        platform.machine(),
    ]
    if any(flag.endswith("=native") for flag in recipe.cflags):
        key.append(platform.node())
    if recipe.uses_nvcc:
        key += [recipe.nvcc_flags(), toolchain.identity(cuda.find_home() / "bin" / "nvcc")]
    return key


def _current(entry: Path) -> Path | None:
    try:
        record = json.loads((entry / "current.json").read_bytes())
        library: Path = entry / record["library"]
        files = {**record["inputs"], library: library.stem}
        return library if all(_digest(Path(path).read_bytes()) == digest for path, digest in files.items()) else None
    except (OSError, ValueError):
        return None


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _write_whole(path: Path, content: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    partial.replace(path)

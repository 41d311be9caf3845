"""The build cache.

Each recipe has a folder, <name>-<hash of sources, flags and tools>, holding:
    current.json    the library's file name, and a hash of each header that it included
    <hash>.so       never rewritten, since a process may have it open; <hash>.o for a unit of the toolkit
    build-*/        one for each attempt, so what is left of a killed build cannot disturb the next
and a lock file beside it, which the kernel releases when its holder dies.
"""

import errno
import fcntl
import hashlib
import json
import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch

from fusedops._forking import close_in_children, no_fork
from fusedops.build import cuda, cuda_pass, parts, toolchain
from fusedops.build.compile import Build, Compiled
from fusedops.build.errors import MOVE_THE_CACHE, BuildError
from fusedops.build.progress import Progress
from fusedops.build.recipe import Recipe

_ENTRY_PATTERN = "*-" + "[0-9a-f]" * 20


def cache_dir() -> Path:
    if chosen := os.environ.get("FUSEDOPS_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    default = os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    if not (parent := os.environ.get("XDG_CACHE_HOME") or default).startswith("~"):
        return Path(parent).absolute() / "fusedops"
    raise BuildError(f"there is no folder {parent} to keep the cache in. {MOVE_THE_CACHE}")


def private_cache_dir() -> Path:
    """Whoever can write to the cache can run code as its user. root can anyway, and fills the caches of images."""
    root = cache_dir()
    with _blaming_the_cache():
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = root.stat()
        if status.st_uid not in (os.geteuid(), 0) or status.st_mode & 0o002:
            raise PermissionError("it belongs to another user, or anyone may write to it")
        if status.st_mode & 0o077 and status.st_uid == os.geteuid():
            try:
                root.chmod(status.st_mode & 0o700)
            except OSError as error:
                if status.st_mode & 0o020 and error.errno != errno.EROFS:
                    raise
        elif status.st_mode & 0o020 and not os.statvfs(root).f_flag & os.ST_RDONLY:
            raise PermissionError("it belongs to root, and its group may write to it")
    return root


def entry_dir(name: str, *key: object) -> Path:
    # The same bytes for a path, whether the locale is ASCII or UTF-8.
    content = json.dumps(key, default=str, ensure_ascii=False).encode(errors="surrogateescape")
    return private_cache_dir() / f"{name}-{_digest(content)}"


@contextmanager
def entry_lock(entry: Path) -> Iterator[None]:
    """Needed for any write. It keeps out other threads as well as other processes."""
    with _blaming_the_cache():
        with no_fork:
            file = entry.with_suffix(".lock").open("ab", buffering=0)
            close_in_children(file)
        with file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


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
    if not _holds(path, _digest(content)):
        with entry_lock(entry):
            if not _holds(path, _digest(content)):
                entry.mkdir(exist_ok=True)
                _write_whole(path, content)
    return path


def build(recipe: Recipe, *, verbose: bool = False, on_compile: Callable[[], None] | None = None) -> Path:
    """The library for `recipe`, compiled only if the cache has no current one. A warm call writes nothing."""
    started = time.time_ns()
    entry = entry_dir(recipe.name, *_key(recipe))
    if kept := _current(entry):
        return kept.path
    with entry_lock(entry):
        if kept := _current(entry):
            return kept.path
        if on_compile:
            on_compile()
        with Progress(recipe.name, not verbose) as progress, _work_folder(entry) as work:
            compilation = Build(recipe, work, verbose, progress)
            own = compilation.compile("its sources", lambda: _compile_expected_parts(recipe, verbose, progress))
            called = toolkit_objects(recipe, [each.path for each in own], verbose, progress)
            library = _move_into(entry, compilation.link([each.path for each in called]))
            compilation.check_symbols(library)
            _record(Compiled(library, {path for each in (*own, *called) for path in each.inputs}), started)
            return library


def toolkit_objects(caller: Recipe, objects: list[Path], verbose: bool, progress: Progress) -> list[Compiled]:
    """The caller's CUDA pass, the parts of the toolkit that `objects` call, and those that these call in turn."""
    found = _objects(cuda_pass.recipe_for(caller), "its CUDA kernels", verbose, progress) if caller.cuda_pass else []
    known: set[str] = set()
    while wanted := parts.named_in([*objects, *(each.path for each in found)]) - known:
        known |= wanted
        if recipe := parts.recipe_for(wanted, caller):
            found += _objects(recipe, "the toolkit", verbose, progress)
    return found


def _objects(recipe: Recipe, what: str, verbose: bool, progress: Progress) -> list[Compiled]:
    """Each unit has an entry of its own, and those that are missing are compiled side by side."""
    started = time.time_ns()
    units = {entry_dir(recipe.name, *_key(replace(recipe, sources=tuple(unit)))): unit for unit in recipe.units()}
    found = {entry: kept for entry in units if (kept := _current(entry))}
    with ExitStack() as stack:
        progress.show(f"waiting for {what}")
        for entry in sorted(units.keys() - found.keys()):  # in one order, or two builds could wait for each other
            stack.enter_context(entry_lock(entry))
            if kept := _current(entry):
                found[entry] = kept
        if missing := [entry for entry in units if entry not in found]:
            work = stack.enter_context(_work_folder(missing[0]))
            rest = replace(recipe, sources=tuple(source for entry in missing for source in units[entry]))
            for entry, made in zip(missing, Build(rest, work, verbose, progress).compile(what), strict=True):
                found[entry] = made._replace(path=_move_into(entry, made.path))
                _record(found[entry], started)
    return [found[entry] for entry in units]


def _compile_expected_parts(caller: Recipe, verbose: bool, progress: Progress) -> None:
    """Otherwise a part is found only once its caller is compiled, and most cores idle through each of those rounds."""
    if caller.expected_parts and (recipe := parts.recipe_for(caller.expected_parts, caller)):
        _objects(recipe, "the toolkit", verbose, progress)


@contextmanager
def _work_folder(entry: Path) -> Iterator[Path]:
    entry.mkdir(exist_ok=True)
    for abandoned in entry.glob("build-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # Not a TemporaryDirectory, which a forked child would remove as it exits.
    work = Path(tempfile.mkdtemp(prefix="build-", dir=entry))
    try:
        yield work
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _move_into(entry: Path, file: Path) -> Path:
    entry.mkdir(exist_ok=True)
    return file.replace(entry / (_digest(file.read_bytes()) + file.suffix))


def _record(made: Compiled, started: int) -> None:
    hashes = {str(path): _digest(path.read_bytes()) for path in sorted(made.inputs)}
    # A file saved while the compiler ran may not be what it read.
    if not any(started <= path.stat().st_mtime_ns <= time.time_ns() for path in made.inputs):
        record = json.dumps({"library": made.path.name, "inputs": hashes}, ensure_ascii=False)
        _write_whole(made.path.with_name("current.json"), os.fsencode(record))


def earlier_builds(recipe: Recipe) -> list[Path]:
    """The libraries that any release made from the sources of `recipe` and the user's headers, as those are now."""
    records = filter(None, map(_read_record, cache_dir().glob(recipe.name + _ENTRY_PATTERN[1:])))
    sources = {str(source): _digest(source.read_bytes()) for source in recipe.sources}
    return [
        library
        for library, inputs in records
        if sources.items() <= inputs.items()
        and _is_intact(library, {path: digest for path, digest in inputs.items() if "/include/fusedops/" not in path})
    ]


@contextmanager
def _blaming_the_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"the cache folder {cache_dir()} cannot be used: {error}. {MOVE_THE_CACHE}") from error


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
        key += [recipe.gpu_targets(), recipe.cuda_cflags, toolchain.identity(cuda.find_nvcc())]
    return key


def _current(entry: Path) -> Compiled | None:
    record = _read_record(entry)
    return Compiled(record[0], set(map(Path, record[1]))) if record and _is_intact(*record) else None


def _is_intact(library: Path, inputs: dict[str, str]) -> bool:
    return _holds(library, library.stem) and all(_holds(Path(path), digest) for path, digest in inputs.items())


def _read_record(entry: Path) -> tuple[Path, dict[str, str]] | None:
    """The library, and the hashes of its inputs. None if the record is absent or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(os.fsdecode((entry / "current.json").read_bytes()))
        return entry / record["library"], dict(record["inputs"])
    return None


def _holds(path: Path, digest: str) -> bool:
    try:
        return _digest(path.read_bytes()) == digest
    except (OSError, ValueError):
        return False


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _write_whole(path: Path, content: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    partial.replace(path)

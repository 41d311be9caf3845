"""From sources, or a built file, to operators."""

from collections.abc import Iterable
from pathlib import Path

from fusedops.build import backends, cache
from fusedops.build.recipe import PathLike, check_library_name
from fusedops.build.user_recipe import for_backend, for_debugging, user_recipe
from fusedops.runtime.calling.operator import OpLibrary
from fusedops.runtime.loading.library import register_library


def load(
    name: str,
    sources: PathLike | Iterable[PathLike],
    *,
    extra_cflags: Iterable[str] | None = None,
    extra_cuda_cflags: Iterable[str] | None = None,
    extra_ldflags: Iterable[str] | None = None,
    extra_include_paths: Iterable[PathLike] | None = None,
    only: Iterable[str] | None = None,
    verbose: bool = False,
    debug: bool = False,
) -> OpLibrary:
    """Builds `sources` unless the cache has a current build, and registers their ops as `torch.ops.<name>`.

    Args:
        name: up to 128 ASCII letters, digits and underscores.
        sources: UTF-8 files that end in `.cpp`, `.cc`, `.cxx`, `.C` or `.cu`. Without a GPU, `.cu` files are left out,
            unless torch has CUDA and `TORCH_CUDA_ARCH_LIST` is set.
        extra_cflags, extra_cuda_cflags, extra_ldflags: one argument in each item. They follow the defaults, such as
            `-O3`. Paths in them must be absolute.
        extra_include_paths: folders to search for headers.
        only: the names of the ops to register. By default, all.
        verbose: show the commands and the compiler's warnings.
        debug: build with symbols and without optimisation, for a debugger or a sanitizer.

    Returns:
        The library, with each op as an attribute, its `name`, and the `path` of its built file.

    Raises:
        BuildError: a source does not compile or link, a tool is missing, or the cache cannot be written.
        DeclarationError: a declaration is wrong. After any error, nothing is registered.
        ValueError: the name is invalid or taken.
    """
    recipe = user_recipe(name, sources, extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths)
    recipe = for_backend(for_debugging(recipe) if debug else recipe, backends.default_backend("cpu"))
    return register_library(cache.build(recipe, verbose=verbose), only, cache.earlier_builds(recipe))


def load_inline(
    name: str,
    cpp_source: str,
    cuda_source: str | None = None,
    *,
    extra_cflags: Iterable[str] | None = None,
    extra_cuda_cflags: Iterable[str] | None = None,
    extra_ldflags: Iterable[str] | None = None,
    extra_include_paths: Iterable[PathLike] | None = None,
    only: Iterable[str] | None = None,
    verbose: bool = False,
    debug: bool = False,
) -> OpLibrary:
    """`load`, from strings. Each is compiled as a file of its own, so it must include `<fusedops/extension.h>`."""
    check_library_name(name)
    texts = {".cpp": cpp_source} | ({} if cuda_source is None else {".cu": cuda_source})
    for text in texts.values():
        if not isinstance(text, str):
            raise TypeError(f"load_inline takes source code as strings, got {type(text).__name__}; files go to load")
    return load(
        name,
        [cache.store_source(name, suffix, text) for suffix, text in texts.items()],
        extra_cflags=extra_cflags,
        extra_cuda_cflags=extra_cuda_cflags,
        extra_ldflags=extra_ldflags,
        extra_include_paths=extra_include_paths,
        only=only,
        verbose=verbose,
        debug=debug,
    )


def load_library(path: PathLike, *, only: Iterable[str] | None = None) -> OpLibrary:
    """Registers the ops of a built plugin under the name that it was built with, and returns them as `load` does.

    Args:
        path: a library's `path`, or a file from `fusedops.build.extension`. Of the latter's builds, the one for this
            CPU's best instruction set is opened.
        only: the names of the ops to register. By default, all.

    Raises:
        OSError: the file cannot be read or linked, as on an older glibc than it was built with.
        ValueError: the file is no plugin, is cut short, comes from a newer fusedops, needs instructions that the CPU
            lacks, or is tied to another torch.
    """
    return register_library(Path(path).expanduser().resolve(), only)

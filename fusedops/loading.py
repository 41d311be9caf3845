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
    """Build `sources` if the cache has no current build, register their ops as `torch.ops.<name>`, and return them.

    .cu sources are left out where there is no GPU, unless torch has CUDA and TORCH_CUDA_ARCH_LIST is set. Each flag
    is one argument. `only` picks ops by name. `debug` builds with symbols and without optimisation. Raises BuildError
    or DeclarationError, and then registers nothing.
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
    """`load`, from strings. Each is compiled as a file of its own, so it includes <fusedops/extension.h> itself."""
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
    """Register the ops of a built plugin, such as `ops.path`, and return them. `only` picks ops by name."""
    return register_library(Path(path).expanduser().resolve(), only)

"""The arguments of `load` and `extension`, checked and turned into a recipe."""

import dataclasses
from collections.abc import Iterable

from fusedops.build import cuda, cuda_pass
from fusedops.build.backends import BASELINE, Backend
from fusedops.build.errors import BuildError
from fusedops.build.recipe import PathLike, Recipe, as_flags, as_paths, check_sources


def user_recipe(
    name: str,
    sources: PathLike | Iterable[PathLike],
    extra_cflags: Iterable[str] | None,
    extra_cuda_cflags: Iterable[str] | None,
    extra_ldflags: Iterable[str] | None,
    extra_include_paths: Iterable[PathLike] | None,
) -> Recipe:
    paths = as_paths(sources)
    check_sources(paths)
    cflags = as_flags(extra_cflags, "extra_cflags")
    if any(path.suffix == ".cu" for path in paths) and not cuda.is_wanted():
        cflags += ("-DFUSEDOPS_CUDA_LEFT_OUT",)
        paths = tuple(path for path in paths if path.suffix != ".cu")
        if not paths:
            raise BuildError(
                f"{name}: every source is a .cu file, and there is no GPU. "
                "To build without one, install a CUDA build of torch and set TORCH_CUDA_ARCH_LIST."
            )
    recipe = Recipe(
        name,
        paths,
        cflags,
        as_flags(extra_cuda_cflags, "extra_cuda_cflags"),
        as_flags(extra_ldflags, "extra_ldflags"),
        as_paths(extra_include_paths),
    )
    return cuda_pass.added_to(recipe)


def for_backend(recipe: Recipe, backend: Backend) -> Recipe:
    """An author who names a CPU with -march gets no instruction beyond it."""
    if any(flag.startswith("-march=") and flag != "-march=native" for flag in recipe.cflags):
        backend = BASELINE
    # The compiler would fuse a * b + c where the set allows, and a plugin's last bits would depend on the machine.
    asks_for_fma = any(flag.startswith(("-march=", "-mfma", "-mavx512")) for flag in recipe.cflags)
    same_bits = ("-ffp-contract=off",) if "-mfma" in backend.cflags and not asks_for_fma else ()
    return dataclasses.replace(recipe, cflags=(*backend.cflags, *same_bits, *recipe.cflags), backend=backend)


def for_debugging(recipe: Recipe) -> Recipe:
    """The author's own flags still come last."""
    return dataclasses.replace(
        recipe, cflags=("-O0", "-g", *recipe.cflags), cuda_cflags=("-O0", "-g", "-G", *recipe.cuda_cflags)
    )

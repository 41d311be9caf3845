"""The arguments of `load` and `extension`, checked and turned into a recipe."""

from collections.abc import Iterable

from fusedops.build import cuda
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
    return Recipe(
        name,
        paths,
        cflags,
        as_flags(extra_cuda_cflags, "extra_cuda_cflags"),
        as_flags(extra_ldflags, "extra_ldflags"),
        as_paths(extra_include_paths),
    )

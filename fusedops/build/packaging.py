"""Builds a plugin ahead of time, from a package's setup.py."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from fusedops.build import cuda, missing_return, toolchain
from fusedops.build.recipe import PathLike, Recipe
from fusedops.build.user_recipe import user_recipe

if TYPE_CHECKING:
    from setuptools import Extension

# setuptools passes on the flags that Python was built with: debug information, and wrapping sums, which hinder loops.
_UNDO_PYTHONS_FLAGS = ("-g0", "-fno-wrapv", "-fstrict-overflow")


def extension(
    name: str,
    sources: Iterable[PathLike],
    *,
    library: str | None = None,
    extra_cflags: Iterable[str] | None = None,
    extra_cuda_cflags: Iterable[str] | None = None,
    extra_ldflags: Iterable[str] | None = None,
    extra_include_paths: Iterable[PathLike] | None = None,
) -> "Extension":
    """An entry for `ext_modules`, to be built by torch's `BuildExtension` and opened with `fusedops.load_library`.

    `name` places the file: "my_ops._C" gives my_ops/_C.abi3.so. Its ops are `torch.ops.<library>.<op>`, where
    `library` is by default the first part of `name`.
    """
    library = library or name.partition(".")[0]
    recipe = user_recipe(library, sources, extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths)
    missing_return.check_sources(recipe)
    return extension_for(name, recipe)


def extension_for(name: str, recipe: Recipe) -> "Extension":
    from torch.utils import cpp_extension

    # setuptools builds later, in this process, so these settings stay.
    toolchain.find_compiler()
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(toolchain.find_ninja().parent)])
    if recipe.uses_nvcc:
        os.environ.update(cuda.link_environment())
        cpp_extension.CUDA_HOME = str(cuda.find_home())
    make = cpp_extension.CUDAExtension if recipe.uses_nvcc else cpp_extension.CppExtension
    made: Extension = make(
        name,
        [os.path.relpath(source) for source in recipe.sources],
        extra_compile_args={
            "cxx": [*_UNDO_PYTHONS_FLAGS, *recipe.compiler_flags()],
            "nvcc": recipe.nvcc_flags(to_run_here=False),
        },
        extra_link_args=recipe.linker_flags(),
        py_limited_api=True,
    )
    return made

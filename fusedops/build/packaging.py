"""Builds a plugin ahead of time, from a package's setup.py."""

import copy
import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusedops.build import cache, cuda, missing_return, toolchain
from fusedops.build.backends import buildable_cpu_backends
from fusedops.build.errors import BuildError
from fusedops.build.prebuilt import SUFFIX
from fusedops.build.progress import Progress
from fusedops.build.recipe import PathLike, Recipe
from fusedops.build.user_recipe import for_backend, user_recipe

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

    Args:
        name: where the file goes. `"my_ops._C"` gives `my_ops/_C.abi3.so` on every Python. On x86-64 it also gives
            `_C_avx2.abi3.so` and `_C_avx512.abi3.so`, among which `load_library` chooses.
        library: the ops become `torch.ops.<library>.<op>`. By default it is the first part of `name`.
        sources, extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths: as for `fusedops.load`.
    """
    library = library or name.partition(".")[0]
    recipe = user_recipe(library, sources, extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths)
    missing_return.check_sources(recipe)
    return extension_for(name, [for_backend(recipe, backend) for backend in buildable_cpu_backends()])


def fused_extensions(*modules: str, root: PathLike = ".") -> list["Extension"]:
    """Entries for `ext_modules` that put the kernels of `fusedops.fuse` ops into a wheel, which then needs no compiler.

    Each op's library is built for every instruction set, and goes beside the op's module, where `fuse` looks for it.

    Args:
        modules: they are imported. Every op counts that this defines in them, or in a module of theirs.
        root: the folder that they are imported from, such as `"src"`.

    Raises:
        BuildError: they define no op.
    """
    from fusedops.fusing import libraries  # which imports this package

    sys.path.insert(0, os.path.abspath(root))
    for name in modules:
        importlib.import_module(name)
    extensions = {}
    for name, sources in libraries.sources.items():
        if any(f"{name}.".startswith(f"{each}.") for each in modules):
            for library, source in sources.items():
                path = Path("build", "fused", f"{library}.cpp")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(source, encoding="utf-8")
                target = f"{sys.modules[name].__package__}.{library}".lstrip(".")
                extensions[target] = extension(target, [path], library=library, extra_cflags=libraries.FLAGS)
    if not extensions:
        raise BuildError(f"importing {', '.join(modules) or 'nothing'} defines no op with fusedops.fuse")
    return list(extensions.values())


def extension_for(name: str, recipes: list[Recipe]) -> "Extension":
    """The extension of the last recipe. Building it also builds the others, for wider instruction sets, beside it."""
    from torch.utils import cpp_extension

    *wider, recipe = (dataclasses.replace(each, to_run_here=False) for each in dict.fromkeys(recipes))
    # setuptools builds later, in this process, so these settings stay.
    toolchain.find_compiler()
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(toolchain.find_ninja().parent)])
    if recipe.uses_nvcc:
        os.environ.update(cuda.link_environment())
        cpp_extension.CUDA_HOME = str(cuda.find_home())
    _extend(cpp_extension.BuildExtension)
    make = cpp_extension.CUDAExtension if recipe.uses_nvcc else cpp_extension.CppExtension
    made: Any = make(
        name,
        [os.path.relpath(source) for source in recipe.sources],
        extra_compile_args={"cxx": [*_UNDO_PYTHONS_FLAGS, *recipe.compiler_flags()], "nvcc": recipe.nvcc_flags()},
        extra_link_args=recipe.linker_flags(),
        py_limited_api=True,
    )
    made.fusedops_recipe = recipe
    made.fusedops_wider_recipes = wider
    return made


@functools.cache
def _extend(command: Any) -> None:
    """An Extension is one file, and has no say in its own build. So torch's command learns to treat ours specially."""
    finalize_options = command.finalize_options
    build_extension = command.build_extension
    get_ext_filename = command.get_ext_filename

    def add_wider_builds(self: Any) -> None:
        listed = self.distribution.ext_modules or []
        self.distribution.ext_modules = [each for given in listed for each in (given, *_take_wider_builds(given))]
        finalize_options(self)

    def build_with_toolkit(self: Any, built: Any) -> None:
        if hasattr(built, "fusedops_recipe"):
            self = _linking_the_toolkit(self, built.fusedops_recipe)
        build_extension(self, built)

    def name_alike_on_every_python(self: Any, name: str) -> str:
        """Python never imports the file, so its own suffixes, such as .abi3-x86_64-linux-gnu.so, mean nothing here."""
        if hasattr(self.ext_map.get(name), "fusedops_recipe"):
            return os.path.join(*name.split(".")) + SUFFIX
        return str(get_ext_filename(self, name))

    command.get_ext_filename = name_alike_on_every_python
    command.finalize_options = add_wider_builds
    command.build_extension = build_with_toolkit


def _take_wider_builds(baseline: Any) -> list[Any]:
    """Copies, so that they have whatever setup.py has changed since it called `extension`."""
    builds = []
    for recipe in getattr(baseline, "__dict__", {}).pop("fusedops_wider_recipes", ()):
        build = copy.deepcopy(baseline)
        build.name = f"{baseline.name}_{recipe.backend.name}"
        build.fusedops_recipe = recipe
        added = [flag for flag in recipe.cflags if flag not in baseline.fusedops_recipe.cflags]
        build.extra_compile_args["cxx"][:0] = added
        builds.append(build)
    if builds:
        baseline.define_macros.append(("FUSEDOPS_HAS_WIDER_BUILDS", None))
    return builds


def _linking_the_toolkit(command: Any, recipe: Recipe) -> Any:
    """A copy of the command for one library, with a folder of its own: the builds share their sources' names."""
    link = command.compiler.link_shared_object

    def link_with_toolkit(objects: list[str], *args: Any, **kwargs: Any) -> None:
        with Progress(recipe.name) as progress:
            called = cache.toolkit_objects(recipe, list(map(Path, objects)), False, progress)
        link([*objects, *(str(each.path) for each in called)], *args, **kwargs)

    command = copy.copy(command)
    command.build_temp = os.path.join(command.build_temp, recipe.backend.name if recipe.backend else "")
    command.compiler = copy.copy(command.compiler)
    command.compiler.link_shared_object = link_with_toolkit
    return command

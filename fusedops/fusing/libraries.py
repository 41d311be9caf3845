"""Where a fused op's kernels come from: a wheel's file beside its module, or else the build cache."""

import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fusedops.build import backends, cache
from fusedops.build.prebuilt import SUFFIX
from fusedops.build.user_recipe import for_backend, user_recipe
from fusedops.loading import load_library
from fusedops.runtime.calling.operator import OpLibrary

# The loops are unrolled and vectorised already, and -O3 would only take longer.
FLAGS = ("-O2",)

# By module, the C++ of each library that its functions have needed. fusedops.build.fused_extensions reads it.
sources: dict[str, dict[str, str]] = {}


def prebuilt(name: str, module: str) -> OpLibrary | None:
    """The name is a digest of the function's maths, so a file from before an edit is not found."""
    if file := getattr(sys.modules.get(module), "__file__", None):
        with suppress(OSError, ValueError):  # there is none, or it cannot be used here, as beside an older glibc
            return load_library(Path(file).with_name(name + SUFFIX))
    return None


def _built(name: str, source: str) -> OpLibrary:
    """As load_inline, but the toolkit's parts are known, and a first build compiles them beside the source."""
    recipe = user_recipe(name, cache.store_source(name, ".cpp", source), FLAGS, None, None, None)
    parts = ("fuse", "micro_kernel", "pack", "threads", *["fuse_gemm", "gemm"] * ("multiply_whole(" in source))
    return load_library(
        cache.build(replace(for_backend(recipe, backends.default_backend("cpu")), expected_parts=parts))
    )


def library_of(name: str, source: str, module: str) -> OpLibrary:
    library = prebuilt(name, module) or _built(name, source)
    sources.setdefault(module, {})[name] = source
    return library

"""Where a fused op's kernels come from: a wheel's file beside its module, or else the build cache."""

import sys
from contextlib import suppress
from pathlib import Path

from fusedops.build.prebuilt import SUFFIX
from fusedops.loading import load_inline, load_library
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


def library_of(name: str, source: str, module: str) -> OpLibrary:
    library = prebuilt(name, module) or load_inline(name, source, extra_cflags=FLAGS)
    sources.setdefault(module, {})[name] = source
    return library

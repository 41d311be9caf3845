"""What `load` compiles for, and what `load_library` chooses. tests/sdk/test_cli.py builds a whole wheel."""

import ctypes
import io
import sys

import pytest
import torch

import fusedops
from fusedops import _instruction_sets
from fusedops.build import backends, cache
from fusedops.build.recipe import Recipe
from fusedops.build.user_recipe import for_backend

needs_avx2 = pytest.mark.skipif("avx2" not in _instruction_sets.runnable(), reason="needs AVX2")
SOURCE = """
#pragma GCC visibility push(default)
extern "C" double multiply_add(double a, double b, double c) { return a * b + c; }
#ifdef __AVX2__
extern "C" void has_avx2() {}
#endif
"""


def build(*flags):
    recipe = Recipe("tiny", (cache.store_source("tiny", ".cpp", SOURCE),), flags)
    return ctypes.CDLL(str(cache.build(for_backend(recipe, backends.AVX2))))


@needs_avx2
@pytest.mark.parametrize(
    ("flags", "is_wide", "is_fused"), [((), True, False), (("-mfma",), True, True), (("-march=x86-64",), False, False)]
)
def test_a_wider_set_changes_no_bit_unless_asked(flags, is_wide, is_fused):
    library = build(*flags)
    library.multiply_add.restype = ctypes.c_double
    result = library.multiply_add(*map(ctypes.c_double, (1 + 2**-30, 1 - 2**-30, -1)))
    assert (hasattr(library, "has_avx2"), result) == (is_wide, -(2**-60) if is_fused else 0)


@needs_avx2
def test_a_library_is_refused_where_its_instructions_are_missing(ops, tmp_path, monkeypatch):
    (tmp_path / "copy.so").write_bytes(ops.path.read_bytes() + b"\0")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    with pytest.raises(ValueError, match="was built for avx"):
        fusedops.load_library(tmp_path / "copy.so")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_compile_shows_its_progress_on_a_terminal_alone(own_cache, monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    cache.build(Recipe("tiny", (cache.store_source("tiny", ".cpp", SOURCE),)))
    if is_terminal:
        assert all(f": {stage}" in stream.getvalue() for stage in ("compiling its sources, 1 of 1 done", "linking"))
        assert stream.getvalue().split("\r")[-2].isspace()
    else:
        assert not stream.getvalue()

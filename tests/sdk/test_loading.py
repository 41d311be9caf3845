"""Building, caching and loading."""

import os
import re
import shlex
import signal
import stat
import subprocess
import sys

import pytest
import torch

import fusedops
from fusedops.build import cache, toolchain
from tests.sdk import scale_plugin
from tests.sdk.libraries import finish, randn, start_python, wait_until
from tests.sdk.scale_plugin import value_and_slope

PRELUDE = "import sys, pathlib; from tests.sdk.scale_plugin import *; folder = pathlib.Path(sys.argv[1])\n"

# Counts compilations, and hangs half way through one while the file `stall` exists.
COMPILER = """#!/bin/sh
case " $* " in *" -c "*unit0*)
  echo >> {folder}/compilations
  if [ -e {folder}/stall ]; then
    echo half > unit0.o
    touch {folder}/stalled
    while [ -e {folder}/stall ]; do sleep 1; done
    exit 1
  fi
esac
exec {compiler} "$@"
"""


@pytest.mark.slow
def test_the_life_of_a_plugin(tmp_path, own_cache, monkeypatch):
    """One story, since each step needs what the one before it built. Every path in it has spaces."""
    folder = tmp_path / "Zoë's $ops & more"
    folder.mkdir()
    compiler = tmp_path / "g++"
    quoted = {"folder": shlex.quote(str(folder)), "compiler": shlex.quote(str(toolchain.find_compiler()))}
    compiler.write_text(COMPILER.format(**quoted))
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    scale_plugin.write_source(folder)
    scale_plugin.write_header(folder, 2)

    _a_killed_build_leaves_no_lock(folder)
    _four_processes_share_one_build(folder)
    first = _a_warm_load_starts_no_process(folder, monkeypatch)
    _an_edited_backward_gets_past_a_warm_compile_cache(folder)
    _two_sources_share_a_name(folder)
    second = _an_edited_header_gives_new_code_and_old_graphs_keep_theirs(folder, first)
    _a_replaced_library_is_opened_again(folder / "moved.so", first, second)


def _compilations(folder):
    return (folder / "compilations").read_text().count("\n")


def _a_killed_build_leaves_no_lock(folder):
    (folder / "stall").touch()
    process = start_python("-c", PRELUDE + "load(folder)", folder, start_new_session=True)
    try:
        wait_until((folder / "stalled").exists, process)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()
        (folder / "stall").unlink()
    assert list(cache.cache_dir().glob("*/build-*"))


def _four_processes_share_one_build(folder):
    before = _compilations(folder)
    script = PRELUDE + "assert value_and_slope(load(folder).scale) == (2, 2)"
    warm_the_compile_cache = PRELUDE + "assert compiled_results(load(folder)) == {(2, 2)}"
    for process in [start_python("-c", each, folder) for each in (script, script, script, warm_the_compile_cache)]:
        finish(process)
    assert _compilations(folder) == before + 1
    assert not list(cache.cache_dir().glob("*/build-*"))


def _a_warm_load_starts_no_process(folder, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(subprocess, "Popen", None)
        picked = scale_plugin.load(folder, only=["other"])
        assert picked.other(torch.ones(())) == 2
        assert not hasattr(picked, "scale") and not hasattr(torch.ops.scaling, "scale")
        with pytest.raises(ValueError, match="'scales', but the library's ops are scale, other"):
            scale_plugin.load(folder, only=["scales"])
        return scale_plugin.load(folder)


EDIT_THE_BACKWARD = """
from torch._dynamo.utils import counters
assert compiled_results(load(folder)) == {(2, 2)}
assert counters["aot_autograd"]["autograd_cache_hit"], "the cache is not warm"
write_source(folder, slope="5")
assert compiled_results(load(folder)) == {(2, 5)}
"""


def _an_edited_backward_gets_past_a_warm_compile_cache(folder):
    finish(start_python("-c", PRELUDE + EDIT_THE_BACKWARD, folder))


def _two_sources_share_a_name(folder):
    before = _compilations(folder)
    for slope, expected in [("kFactor", 2), ("5", 5), ("kFactor", 2)]:
        scale_plugin.write_source(folder, slope)
        assert value_and_slope(scale_plugin.load(folder).scale) == (2, expected)
        assert value_and_slope(torch.ops.scaling.scale) == (2, expected)
    assert _compilations(folder) == before


def _an_edited_header_gives_new_code_and_old_graphs_keep_theirs(folder, old):
    x = torch.ones((), requires_grad=True)
    recorded = old.scale(x)
    scale_plugin.write_header(folder, 3)
    new = scale_plugin.load(folder)
    assert value_and_slope(new.scale) == value_and_slope(torch.ops.scaling.scale) == (3, 3)
    assert torch.autograd.grad(recorded, x) == (2,)
    assert value_and_slope(torch.compile(old.scale, fullgraph=True, backend="aot_eager")) == (2, 2)
    return new


def _a_replaced_library_is_opened_again(path, *builds):
    for factor, ops in enumerate(builds, 2):
        path.unlink(missing_ok=True)
        path.write_bytes(ops.path.read_bytes() + b"\0")  # so that it is a file which this process has not seen
        assert value_and_slope(fusedops.load_library(path).scale) == (factor, factor)


def test_load_inline_with_a_changed_signature(ops, own_cache):
    """The second op has another schema, and its CUDA source is left out where there is no GPU."""
    source = """#include <fusedops/extension.h>
    fusedops::Tensor f(const fusedops::Tensor& x, double by) { return torch::stable::subtract(x, x, by); }
    FUSEDOPS_OP(cube).Inputs({"x"}).Outputs({"out"}).Attrs({"by: double = 3"}).Cpu<f>();"""
    cuda_source = None if fusedops.build.cuda.is_wanted() else "not compiled"
    try:
        new = fusedops.load_inline(ops.name, source, cuda_source, extra_cflags=["-O0"])
        x = randn(3)
        torch.testing.assert_close(
            [new.cube(x), torch.ops.fusedops_features.cube(x, 2.0), ops.cube(x)], [-2 * x, -x, x**3]
        )
    finally:
        fusedops.load_library(ops.path)


@pytest.mark.parametrize("verbose", [False, True])
def test_the_same_compile_error_twice(tmp_path, own_cache, verbose):
    source = tmp_path / "broken.cpp"
    source.write_bytes("\nint x = undeclared;  // é\n".encode("latin-1"))
    for _ in range(2):
        with pytest.raises(fusedops.BuildError, match=rf"{re.escape(str(source))}:2:\d+: error: .*undeclared"):
            fusedops.load("broken", [source], verbose=verbose)


def test_a_missing_compiler_says_what_to_install(own_cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(fusedops.BuildError, match=r"`no-such-compiler` was not found\. Install one with"):
        fusedops.load_inline("anything", "")


def test_wrong_arguments(tmp_path, own_cache):
    with pytest.raises(fusedops.BuildError, match=r"absent\.cpp does not exist"):
        fusedops.load("anything", [tmp_path / "absent.cpp"])
    with pytest.raises(ValueError, match="not a valid library name"):
        fusedops.load_inline("my-ops", "")
    with pytest.raises(TypeError, match="extra_cflags must be a list"):
        fusedops.load_inline("anything", "", extra_cflags="-O2")


def test_a_library_that_is_no_plugin(own_cache):
    with pytest.raises(ValueError, match=r"not built with <fusedops/extension\.h>"):
        fusedops.load_inline("plain", "int number = 1;")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: b"", "not a shared library"),
        (lambda content: b"// some text", "not a shared library"),
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: content.replace(b"plugin-format=4;", b"plugin-format=9;"), "newer fusedops"),
        (lambda content: content + b"fusedops-plugin-torch=2.1.0;", r"ties it to torch 2\.1\.0"),
    ],
)
def test_a_file_that_cannot_be_loaded_says_why(ops, tmp_path, change, message):
    (tmp_path / "changed.so").write_bytes(change(ops.path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        fusedops.load_library(tmp_path / "changed.so")


def test_a_missing_library(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.so"):
        fusedops.load_library(tmp_path / "absent.so")


def test_the_cache_is_private(own_cache):
    assert stat.S_IMODE(cache.private_cache_dir().stat().st_mode) == 0o700
    own_cache.chmod(0o755)
    assert stat.S_IMODE(cache.private_cache_dir().stat().st_mode) == 0o700
    own_cache.chmod(0o777)
    with pytest.raises(fusedops.BuildError, match="anyone may write to it"):
        fusedops.load_inline("anything", "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF")
def test_a_plugin_needs_neither_python_nor_the_unstable_parts_of_torch(ops):
    undefined = subprocess.check_output(["nm", "-DuC", ops.path], text=True)
    assert "aoti_torch_" in undefined
    assert not re.search(r" (_?Py|at::|c10::)", undefined)

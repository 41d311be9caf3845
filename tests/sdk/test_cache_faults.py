"""Whatever the file system does, a warm load works, and a cold one works or says what to do."""

import errno
import fcntl
import os
import shlex

import pytest

import fusedops
from fusedops.build import cache, toolchain
from fusedops.build.recipe import Recipe
from tests.sdk.libraries import finish, start_python

PRELUDE = """
import os, sys, pytest, torch, fusedops
SOURCE = '''#include <fusedops/extension.h>
fusedops::Tensor f(const fusedops::Tensor& x) { return torch::stable::subtract(x, x, 3); }
FUSEDOPS_OP(f).Inputs({"x"}).Outputs({"out"}).Cpu<f>();'''

def load(name="faulty"):
    assert fusedops.load_inline(name, SOURCE, extra_cflags=["-O0"]).f(torch.ones(())) == -2
"""

# Permissions would not hold back root, so the calls themselves are made to fail.
REFUSE_WRITES = """
def refuse(event, args):
    writes = args[2] & (os.O_WRONLY | os.O_RDWR) if event == "open" else event in ("os.mkdir", "os.chmod", "os.rename")
    if writes and str(args[0]).startswith(os.environ["FUSEDOPS_CACHE_DIR"]):
        raise OSError(code, os.strerror(code))

os.chmod(os.environ["FUSEDOPS_CACHE_DIR"], 0o755)
sys.addaudithook(refuse)
for code in map(int, sys.argv[1:]):
    load()
    with pytest.raises(fusedops.BuildError, match=f"{os.strerror(code)}.*Set FUSEDOPS_CACHE_DIR"):
        load("cold")
"""


def test_a_cache_filled_in_an_ascii_locale_serves_another_one_read_only(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_CACHE_DIR", str(tmp_path / "Zoë 缓存"))
    with monkeypatch.context() as ascii_locale:
        ascii_locale.setenv("LC_ALL", "C")
        finish(start_python("-X", "utf8=0", "-c", PRELUDE + "load()"))
    codes = errno.EROFS, errno.EACCES, errno.ENOSPC
    finish(start_python("-X", "utf8=1", "-c", PRELUDE + REFUSE_WRITES, *codes))


def build(text="int number = 1;", **options):
    """No torch header, so that it takes a moment."""
    return cache.build(Recipe("tiny", (cache.store_source("tiny", ".cpp", text),)), **options)


@pytest.mark.parametrize("damage", [b"", b"[]", b"{}", b'{"library": 1, "inputs": 1}', b"\xff\0"])
def test_any_damaged_file_is_repaired(own_cache, damage):
    content = build().read_bytes()
    for pattern in ("*/tiny.cpp", "*/current.json", "*/*.so"):
        (path,) = own_cache.glob(pattern)
        path.write_bytes(damage)
        assert build().read_bytes() == content
        assert path.read_bytes() != damage
    build(on_compile=pytest.fail)


def test_a_cache_that_root_filled_serves_other_users(own_cache, monkeypatch):
    library = build()
    own_cache.chmod(0o755)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    if os.getuid() == 0:
        assert build(on_compile=pytest.fail) == library
        own_cache.chmod(0o775)
    with pytest.raises(fusedops.BuildError, match=r"it belongs to .* Set FUSEDOPS_CACHE_DIR"):
        build()


def test_a_file_system_without_locks(own_cache, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    library = build()
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert build() == library
    with pytest.raises(fusedops.BuildError, match=r"No locks available\. Set FUSEDOPS_CACHE_DIR"):
        build("int other;")


def test_a_file_where_the_cache_should_be(own_cache):
    own_cache.touch()
    with pytest.raises(fusedops.BuildError, match=r"File exists.* Set FUSEDOPS_CACHE_DIR"):
        build()


def test_a_disk_that_fills_under_the_compiler(tmp_path, own_cache, monkeypatch):
    compiler = tmp_path / "g++"
    fail = f'case " $* " in *" -c "*) echo "cannot write: {os.strerror(errno.ENOSPC)}"; exit 1;; esac'
    compiler.write_text(f'#!/bin/sh\n{fail}\nexec {shlex.quote(str(toolchain.find_compiler()))} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(fusedops.BuildError, match=r"(?s)No space left.*A disk is full"):
        build()
    assert not list(own_cache.glob("*/build-*"))

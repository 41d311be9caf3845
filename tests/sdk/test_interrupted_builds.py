"""Signals and forks while the compiler runs."""

import fcntl
import os
import shlex
import signal
import sys

import pytest

from fusedops.build import backends, toolchain
from fusedops.ops import _builtin
from tests.sdk.libraries import finish, start_python, wait_until

# Holds a lock on the file `compiling` for as long as it lives, and waits while the file `stall` exists.
COMPILER = """#!/bin/sh
case " $* " in *" -c "*unit0*)
  {python} -c "
import fcntl, os, time
fcntl.flock(os.open('{folder}/compiling', os.O_CREAT), fcntl.LOCK_EX)
open('{folder}/stalled', 'w')
while os.path.exists('{folder}/stall'): time.sleep(0.05)" || exit 1
esac
exec {compiler} "$@"
"""

PRELUDE = """
import os, pathlib, signal, sys, threading, torch, fusedops
from fusedops.build import cache
from fusedops.build.recipe import Recipe
from tests.sdk.libraries import TIMEOUT, wait_until

folder = pathlib.Path(sys.argv[1])
signal.signal(signal.SIGINT, signal.default_int_handler)

def build(name="tiny"):
    return cache.build(Recipe(name, (cache.store_source(name, ".cpp", "int number;"),)))
"""


@pytest.fixture
def folder(tmp_path, own_cache, monkeypatch):
    tools = {"python": shlex.quote(sys.executable), "compiler": shlex.quote(str(toolchain.find_compiler()))}
    (tmp_path / "g++").write_text(COMPILER.format(folder=tmp_path, **tools))
    (tmp_path / "g++").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "g++"))
    (tmp_path / "stall").touch()
    yield tmp_path
    (tmp_path / "stall").unlink(missing_ok=True)


def compiler_has_ended(folder):
    with (folder / "compiling").open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_the_compiler_ends_with_its_build(folder, how):
    """After Ctrl-C the interpreter lives on, as a notebook's does."""
    script = PRELUDE + "try: build()\nexcept KeyboardInterrupt: wait_until(lambda: not (folder / 'stall').exists())"
    with start_python("-c", script, folder) as process:
        try:
            wait_until((folder / "stalled").exists, process)
            assert not compiler_has_ended(folder)
            os.kill(process.pid, how)
            wait_until(lambda: compiler_has_ended(folder))
        finally:
            (folder / "stall").unlink()
        assert process.wait() == (0 if how == signal.SIGINT else -how)


# The built-in's own sources would take a minute, so its stalled build gives way to the library that is already made.
FORK = """
from fusedops.ops import _builtin
_builtin.library_path = lambda name, backend: build() and pathlib.Path(sys.argv[2])

def call():
    assert fusedops.gru(torch.zeros(1, 3), [1], torch.zeros(1, 3), h0=torch.ones(1, 1)) == 0.5

thread = threading.Thread(target=call)
thread.start()
wait_until((folder / "stalled").exists)
if not (idle := os.fork()):
    sys.exit()
os.waitpid(idle, 0)
if not (child := os.fork()):
    signal.alarm(TIMEOUT)
    call()
    build("other")
    sys.exit()
(folder / "stall").unlink()
thread.join()
assert os.waitpid(child, 0)[1] == 0
assert "cpu" in _builtin._builtins["gru"].bound
"""


@pytest.fixture(scope="module")
def gru_library():
    return _builtin.library_path("gru", backends.default_backend("cpu"))


def test_a_child_forked_during_a_build_runs_and_builds(gru_library, folder):
    finish(start_python("-c", PRELUDE + FORK, folder, gru_library))

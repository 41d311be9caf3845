"""Builds are the cost of these tests, so most run on one instruction set: the CPU's best, or the first `--backend`."""

import pytest

from fusedops.fusing import libraries
from tests.conftest import chosen_backends


@pytest.fixture(autouse=True)
def _instruction_set(request, monkeypatch):
    own = [request.getfixturevalue("backend")] if "backend" in request.fixturenames else []
    named = chosen_backends(request.config) if request.config.getoption("backend") else []
    if on_cpu := [backend for backend in own or named if backend.device == "cpu"]:
        monkeypatch.setenv("FUSEDOPS_CPU_ISA", on_cpu[0].name)


@pytest.fixture
def unoptimised(request, monkeypatch):
    """It halves the time of a long function's build. With `--backend`, the flags are those that users get."""
    if not request.config.getoption("backend"):
        monkeypatch.setattr(libraries, "FLAGS", (*libraries.FLAGS, "-O0"))

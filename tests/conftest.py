"""A test that takes `backend` or `device` runs on every back end that this machine has; `--backend` picks some.

The built-ins' libraries come from the ordinary build cache, which all runs and all xdist workers share under a lock.
"""

import os

# Idle threads that spin would take the cores of other xdist workers. OpenMP reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from fusedops.build import backends
from fusedops.ops._builtin import select_backend
from tests.emulator import EMULATED

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whichever modules are imported, so its examples would differ from run to run.
providers._get_local_constants = lambda: providers._local_constants


def available_backends():
    return [*backends.runnable_cpu_backends(), EMULATED, *[backends.CUDA] * torch.cuda.is_available()]


def chosen_backends(config):
    available = {backend.name: backend for backend in available_backends()}
    names = config.getoption("backend") or available
    if unknown := [name for name in names if name not in available]:
        raise pytest.UsageError(f"--backend {unknown[0]}: this machine has {', '.join(available)}")
    return [available[name] for name in names]


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", metavar="NAME", help="run on this back end; may be repeated")
    parser.addoption("--drawn", default="0:3", metavar="FIRST:END", help="the seeds of the functions drawn for `fuse`")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "cpu_kernels: run on the CPU's instruction sets, and not on CUDA or its emulator"
    )
    config.addinivalue_line("markers", "cuda_kernels: run on CUDA and its emulator alone")
    config.addinivalue_line("markers", "on_backend: given to every test that takes `backend` or `device`")
    config.addinivalue_line("markers", "small_calls: drop-ins leave small calls to torch, as they do for users")
    config.addinivalue_line("markers", "slow: left out unless `-m` asks for it")
    chosen_backends(config)


def marks_of(backend, config):
    """Compiling for the CPU's narrower instruction sets takes minutes, so they are slow unless they are named."""
    is_narrower = backend in backends.runnable_cpu_backends()[1:] and not config.getoption("backend")
    return [pytest.mark.on_backend, *[pytest.mark.slow] * is_narrower]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        backends = chosen_backends(metafunc.config)
        for device in ("cpu", "cuda"):
            if metafunc.definition.get_closest_marker(f"{device}_kernels"):
                backends = [backend for backend in backends if backend.device == device]
        parameters = [pytest.param(each, id=each.name, marks=marks_of(each, metafunc.config)) for each in backends]
        # The scope groups a module's tests by back end, so that libraries are seldom swapped.
        metafunc.parametrize("backend", parameters, indirect=True, scope="module")


@pytest.fixture(scope="module")
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    """Where this back end's tensors live."""
    return torch.device(backend.tensor_device)


@pytest.fixture(autouse=True)
def _fresh_state(request, monkeypatch):
    """Selects the test's back end, or else the CPU's usual one, and seeds torch.

    Drop-ins and patched models run their kernels on the smallest call, and so act alike on every CPU.
    """
    monkeypatch.setenv("FUSEDOPS_FUSE_SMALL", "0" if request.node.get_closest_marker("small_calls") else "1")
    uses_backend = "backend" in request.fixturenames
    select_backend(request.getfixturevalue("backend") if uses_backend else backends.default_backend("cpu"))
    torch.manual_seed(0)

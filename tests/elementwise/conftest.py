import pytest

from fusedops.build.backends import default_backend
from tests.elementwise.library import library


@pytest.fixture
def ops(backend):
    return library(backend)


@pytest.fixture
def cpu_ops():
    """For what does not depend on the back end."""
    return library(default_backend("cpu"))

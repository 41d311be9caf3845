"""A test that takes an op's `name` and `device` runs on the back ends for which that op has kernels."""

from fusedops.ops._sources import operator_names
from tests.safety.valid_calls import LIBRARY_OF


def pytest_collection_modifyitems(items):
    def has_kernels(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        library, backend = LIBRARY_OF.get(parameters.get("name")), parameters.get("backend")
        return not (library and backend) or library in operator_names(backend.device)

    items[:] = filter(has_kernels, items)

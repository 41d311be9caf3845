"""A test that takes `case` runs for every operator; with `variant` or `golden_path`, for each of those too.

One that takes `device` runs on every back end for which the operator has kernels. The others run on the CPU's best.
"""

from fusedops.build.backends import Backend
from tests.contract.case import Case, all_cases
from tests.golden_files import golden_paths


def pytest_collection_modifyitems(items):
    def has_kernels(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        cases = [value for value in parameters.values() if isinstance(value, Case)]
        backend = parameters.get("backend")
        return not isinstance(backend, Backend) or all(backend.device in case.devices for case in cases)

    items[:] = filter(has_kernels, items)


def pytest_generate_tests(metafunc):
    cases = all_cases()
    if "variant" in metafunc.fixturenames:
        pairs = {f"{case.name}-{name}": (case, options) for case in cases for name, options in case.variants.items()}
        metafunc.parametrize(("case", "variant"), pairs.values(), ids=pairs.keys())
    elif "golden_path" in metafunc.fixturenames:
        cases = [case for case in cases if case.golden]
        pairs = {f"{case.name}-{path.stem}": (case, path) for case in cases for path in golden_paths(case.golden)}
        metafunc.parametrize(("case", "golden_path"), pairs.values(), ids=pairs.keys())
    elif "dropout_case" in metafunc.fixturenames:
        metafunc.parametrize("dropout_case", [case for case in cases if case.dropout], ids=lambda case: case.name)
    elif "weighted_case" in metafunc.fixturenames:
        metafunc.parametrize("weighted_case", [case for case in cases if case.weights], ids=lambda case: case.name)
    elif "case" in metafunc.fixturenames:
        metafunc.parametrize("case", cases, ids=lambda case: case.name)

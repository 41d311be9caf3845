"""An operator is pickled by reference, as a function is: by its names, and how to make it if it is not loaded."""

import copyreg
import importlib
import pickle
import sys
from pathlib import Path
from typing import Any

from fusedops.meta.statements import Statement
from fusedops.runtime.calling.operator import LoadedOperator
from fusedops.runtime.loading import library


def register_with_pickle() -> None:
    copyreg.pickle(LoadedOperator, _reduce)


def _reduce(operator: LoadedOperator) -> tuple[Any, ...]:
    if operator.imported_as and _imported(*operator.imported_as) is operator:
        return import_operator, operator.imported_as
    path, digest = operator.origin or ("", "")
    arguments: list[Any] = [operator.library_name, operator.meta.name, str(path), digest]
    arguments += map(_pickled, operator.functions())
    kernels = [{device: each.function for device, each in op.python_kernels.items()} for op in operator.kernel.chain()]
    if any(kernels):
        arguments += [_pickled(kernels), [(statement.kind, statement.fields) for statement in operator.definition]]
    return restore, tuple(arguments)


def _imported(module: str, qualified_name: str) -> LoadedOperator | None:
    found: Any = sys.modules.get(module)
    for name in (*qualified_name.split("."), "_operator"):
        found = getattr(found, name, None)
    return found


def import_operator(module: str, qualified_name: str) -> LoadedOperator:
    """Pickles name this function: it must keep its arguments, and a new name goes into stored/released.py."""
    importlib.import_module(module)
    if operator := _imported(module, qualified_name):
        return operator
    raise pickle.UnpicklingError(f"{module}.{qualified_name} is no longer an op made by fusedops.fuse")


def restore(
    library_name: str,
    op_name: str,
    path: str,
    digest: str,
    rule: bytes,
    infer: bytes,
    formula: bytes | None = None,
    python_kernels: bytes | None = None,
    definition: list[tuple[str, dict[str, list[str]]]] | None = None,
) -> LoadedOperator:
    """Pickles name this function: it must keep its arguments, and a new name goes into stored/released.py."""
    if operator := library.find_operator(library_name, op_name, digest):
        return operator
    # Importing the module that defines these may itself load the library.
    rule_function, infer_function, formula_function, kernels = (
        pickle.loads(each) if each else None for each in (rule, infer, formula, python_kernels)
    )
    if operator := library.find_operator(library_name, op_name, digest):
        return operator
    if definition and kernels:
        statements = [Statement(kind, op_name, fields=fields) for kind, fields in definition]
        library.register_definition(library_name, statements, kernels)
    elif definition:
        raise pickle.UnpicklingError(
            f"the op {library_name}.{op_name} is not defined, and pickle could not name its kernels: call "
            "fusedops.define first, or move them to the top of a module"
        )
    elif Path(path).is_file():
        library.register_library(Path(path), [op_name])
    if not (operator := library.find_operator(library_name, op_name, digest)):
        raise pickle.UnpicklingError(
            f"the op {library_name}.{op_name} is not loaded, and its library is no longer at {path}: load the library "
            "first, with fusedops.load or fusedops.load_library"
        )
    if kernels and not definition:
        operator.add_python_kernels(kernels)
    if rule_function:
        operator.set_grad(rule_function)
    if infer_function:
        operator.set_infer(infer_function)
    if formula_function:
        operator.set_formula(formula_function)
    return operator


def _pickled(functions: Any) -> bytes:
    """A lambda is left behind: a process that loads the library itself has no need of it."""
    try:
        return pickle.dumps(functions)
    # pickle looks for a function from `exec` in every module, and a lazy one, as in transformers, may fail to import.
    except (pickle.PicklingError, AttributeError, TypeError, ImportError):
        return pickle.dumps(None)

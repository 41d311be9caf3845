"""An operator is pickled by reference, as a function is: by its names, and the file to open if it is not loaded."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fusedops.runtime import library
from fusedops.runtime.operator import Operator


def reduce(operator: Operator) -> tuple[Any, ...]:
    path, digest = operator.origin or ("", "")
    functions = map(_pickled, operator.functions())
    return restore, (operator.library_name, operator.meta.name, str(path), digest, *functions)


def restore(
    library_name: str, op_name: str, path: str, digest: str, rule: bytes, infer: bytes, formula: bytes | None = None
) -> Operator:
    """Pickles name this function: it must keep its name, its module and its arguments."""
    if operator := library.find_operator(library_name, op_name, digest):
        return operator
    # Importing the module that defines these may itself load the library.
    rule_function, infer_function = pickle.loads(rule), pickle.loads(infer)
    formula_function = pickle.loads(formula) if formula else None
    if operator := library.find_operator(library_name, op_name, digest):
        return operator
    if Path(path).is_file():
        library.register_library(Path(path), [op_name])
    if not (operator := library.find_operator(library_name, op_name, digest)):
        raise pickle.UnpicklingError(
            f"the op {library_name}.{op_name} is not loaded, and its library is no longer at {path}: load the library "
            "first, with fusedops.load or fusedops.load_library"
        )
    if rule_function:
        operator.set_grad(rule_function)
    if infer_function:
        operator.set_infer(infer_function)
    if formula_function:
        operator.set_formula(formula_function)
    return operator


def _pickled(function: Callable[..., Any] | None) -> bytes:
    """A lambda is left behind: a process that loads the library itself has no need of it."""
    try:
        return pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return pickle.dumps(None)

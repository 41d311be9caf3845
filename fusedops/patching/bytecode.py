"""Reads which names a function uses, and copies it with other values for them. No source text is needed."""

import dis
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

# The interpreter reads these from a function's globals without asking `__missing__`.
_MODULE_NAMES = ("__name__", "__package__", "__spec__", "__builtins__", "__file__", "__loader__")
_NAMESPACE_BUILTINS = {"globals", "eval", "exec"}
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")


class Use(NamedTuple):
    """A dotted name, such as `nn.functional.dropout`, that starts at a global or at a variable of the closure."""

    is_global: bool
    names: tuple[str, ...]
    is_compared: bool


def _bodies(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _bodies(constant)


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    """Those of the functions within it too."""
    every = (instruction for body in _bodies(code) for instruction in dis.get_instructions(body))
    return [(each.opname, each.argval) for each in every if each.opname != "EXTENDED_ARG"]


def names_in(code: types.CodeType) -> set[str]:
    """Of globals and attributes alike."""
    return {name for body in _bodies(code) for name in body.co_names}


def uses(code: types.CodeType) -> set[Use]:
    found, is_global = set(), False
    names: tuple[str, ...] = ()
    for operation, name in _instructions(code):
        if names and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            names += (name,)
            continue
        if names:
            found.add(Use(is_global, names, operation in _COMPARISONS))
        is_global = operation == "LOAD_GLOBAL"
        names = (name,) if is_global or (operation == "LOAD_DEREF" and name in code.co_freevars) else ()
    return found


def can_be_copied(code: types.CodeType) -> bool:
    """A copy has globals of its own, so it must not write to them."""
    return not any(
        operation in ("STORE_GLOBAL", "DELETE_GLOBAL")
        or (operation in ("STORE_DEREF", "DELETE_DEREF") and name in code.co_freevars)
        or (operation == "LOAD_GLOBAL" and name in _NAMESPACE_BUILTINS)
        for operation, name in _instructions(code)
    )


def has_side_effects(code: types.CodeType) -> bool:
    """Of the kinds that no stand-in would see."""
    return not can_be_copied(code) or any(operation == "IMPORT_NAME" for operation, _ in _instructions(code))


def is_model_code(function: types.FunctionType) -> bool:
    """Anyone's, and torch's layers. Not the rest of torch, the standard library or fusedops."""
    module = str(function.__globals__.get("__name__"))
    package = module.partition(".")[0]
    if package == "torch":
        return module.startswith("torch.nn.modules.") and module != "torch.nn.modules.module"
    return package == "__main__" or (package != "fusedops" and package not in sys.stdlib_module_names)


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def copy_of(
    function: types.FunctionType, find_global: Callable[[str], Any], cells: Mapping[str, types.CellType]
) -> types.FunctionType:
    """The same code, which asks `find_global` each time that it reads a global, and has `cells` in its closure."""
    namespace = type("Globals", (dict,), {"__missing__": staticmethod(find_global)})()
    namespace.update({name: function.__globals__[name] for name in _MODULE_NAMES if name in function.__globals__})
    # The interpreter specialises a code object for the globals that it meets, so the copy has its own.
    return variant_of(function, function.__code__.replace(), namespace, cells)


def variant_of(
    function: types.FunctionType, code: types.CodeType, namespace: dict[str, Any], cells: Mapping[str, types.CellType]
) -> types.FunctionType:
    closure = tuple({**cells_of(function), **cells}.values())
    copy = types.FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
    copy.__module__, copy.__qualname__ = function.__module__, function.__qualname__
    return copy

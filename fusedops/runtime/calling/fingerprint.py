"""A digest of a Python function and of all that it can reach, which is the same in every process.

It goes into the key of torch.compile's disk cache. A stale hit would be a wrong gradient and a miss is only a wait, so
whatever cannot be read in full, such as a tensor or an extension's function, leaves the function with no digest.
"""

import dis
import enum
import functools
import hashlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

# These are known by name and version, and their functions depend on nothing but their arguments.
_LIBRARIES = frozenset(
    [
        *("torch", "numpy", "builtins", "math", "cmath", "operator", "_operator", "itertools", "functools"),
        *("_functools", "collections", "numbers", "typing", "types", "abc", "enum", "dataclasses", "contextlib"),
        *("warnings", "_warnings", "_collections", "reprlib"),
    ]
)
_READS_ELSEWHERE = frozenset(["open", "input", "eval", "exec", "globals", "vars", "__import__"])
# NumPy's and torch's functions that depend on more than their arguments.
_READS_A_FILE = frozenset(["load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "from_file", "memmap"])
# With one of these, code can reach a module's member by a name that it computes.
_LOOKS_UP_NAMES = frozenset(["getattr", "attrgetter", "methodcaller", "__dict__", "__getattribute__"])
_PLAIN_TYPES = (
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
# What Python and autograd put into a class for themselves.
_BOOKKEEPING = frozenset(
    [
        *("__dict__", "__weakref__", "__doc__", "__module__", "__annotations__", "__firstlineno__", "__slotnames__"),
        *("__annotate_func__", "__annotations_cache__"),  # from Python 3.14 on
        *("__dataclass_fields__", "__dataclass_params__", "_abc_impl", "_backward_cls"),
    ]
)
_MOST_OBJECTS = 50_000

# From the names that a piece of code uses to whatever else it may reach by them.
Resolver = Callable[[set[str]], Iterable[Any]]


class _UnreadableError(Exception):
    pass


def fingerprint(value: Any, resolve: Resolver) -> str | None:
    """An object with a method `fingerprint_parts` counts as what that returns."""
    walk = _Walk()
    try:
        walk.visit(value)
        walk.follow_names(resolve)
    except (_UnreadableError, RecursionError):
        return None
    return hashlib.sha256(repr([sys.version_info[:2], walk.words]).encode()).hexdigest()[:16]


def _library_of(name: Any) -> str | None:
    top = str(name).partition(".")[0]
    return f"{top} {getattr(sys.modules.get(top), '__version__', '')}" if top in _LIBRARIES else None


def _is_made_for_a_caller(kind: type) -> bool:
    """A class from `types.new_class`, or from a call of a metaclass, bears the name of the module that made it."""
    return kind.__module__ in ("types", "abc") and vars(sys.modules[kind.__module__]).get(kind.__name__) is not kind


class _Walk:
    def __init__(self) -> None:
        self.words: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # it holds each object, or an id could be used again
        self._names: set[str] = set()
        self._modules: list[types.ModuleType] = []

    def follow_names(self, resolve: Resolver) -> None:
        """A module may be handed from one function to another, so it counts for every name that any of them uses."""
        count = None
        while count != (len(self._names), len(self._modules)):
            count = len(self._names), len(self._modules)
            for module in list(self._modules):
                self._visit_items({name: vars(module)[name] for name in sorted(self._names & vars(module).keys())})
            self._visit_all(resolve(self._names))
        if self._names & _READS_A_FILE or (self._modules and self._names & _LOOKS_UP_NAMES):
            raise _UnreadableError

    def visit(self, value: Any) -> None:
        if len(self.words) > _MOST_OBJECTS:
            raise _UnreadableError
        kind = type(value)
        if kind in _PLAIN_TYPES:
            self.words.append(repr(value))
            if kind is str:
                self._names.add(value)  # for getattr
        elif kind is tuple:
            self._visit_all(value)
        elif kind in (set, frozenset) and all(type(item) in _PLAIN_TYPES for item in value):
            self._visit_all(sorted(value, key=repr))
        elif id(value) in self._seen:
            self.words.append(self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self.words.append(kind.__qualname__)
            self._visit_object(value)

    def _visit_all(self, values: Iterable[Any]) -> None:
        self.words.append("(")
        for value in values:
            self.visit(value)
        self.words.append(")")

    def _visit_items(self, items: Any) -> None:
        self._visit_all(list(items.items()))

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if hasattr(kind, "fingerprint_parts"):
            self._visit_all(value.fingerprint_parts())
        elif kind is list:
            self._visit_all(value)
        elif kind in (dict, types.MappingProxyType):
            self._visit_items(value)
        elif kind is types.CodeType:
            self._visit_code(value)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind is types.MethodType:
            described = hasattr(type(value.__self__), "fingerprint_parts")
            self._visit_all([value.__name__ if described else value.__func__, value.__self__])
        elif kind in (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType):
            self._visit_native(value)
        elif kind is functools.partial:
            self._visit_all([value.func, value.args, value.keywords])
        elif kind in (staticmethod, classmethod, type(functools.cache(len))):
            self.visit(value.__wrapped__)
        elif kind is property:
            self.visit(value.fget)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, enum.Enum):
            self._visit_all([kind, vars(value)])
        else:
            self._visit_instance(value)

    def _visit_code(self, code: types.CodeType) -> None:
        """Without its file and lines, so that moving a function is no edit."""
        self.words += [code.co_code, getattr(code, "co_exceptiontable", b""), code.co_names, code.co_varnames]
        self.words += [code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags]
        self._names.update(code.co_names)
        self._visit_all(code.co_consts)

    def _visit_function(self, function: types.FunctionType) -> None:
        # Not `__module__`, which a decorator copies from the function that it wraps.
        if library := _library_of(function.__globals__.get("__name__")):
            self._names.update(_READS_A_FILE & {function.__name__})
            self.words += [library, function.__module__, function.__qualname__, function.__code__.co_firstlineno]
        else:
            self._visit_all([function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)])
            self._visit_globals(function.__code__, function.__globals__)
        for cell in function.__closure__ or ():
            try:
                self.visit(cell.cell_contents)
            except ValueError:  # not assigned yet
                raise _UnreadableError from None

    def _visit_globals(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                if name in scope:
                    self.visit(scope[name])
                elif name in _READS_ELSEWHERE:
                    raise _UnreadableError
            elif instruction.opname == "IMPORT_NAME":  # any: `from .math import f` names a module of the user's
                raise _UnreadableError
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self._visit_globals(constant, scope)

    def _visit_native(self, function: Any) -> None:
        owner = getattr(function, "__self__", getattr(function, "__objclass__", None))
        home = getattr(function, "__module__", None)
        if home is None and owner is not None and not isinstance(owner, types.ModuleType):
            home = (owner if isinstance(owner, type) else type(owner)).__module__
            self.visit(owner)
        if function.__name__ in _READS_ELSEWHERE | _READS_A_FILE or not (library := _library_of(home)):
            raise _UnreadableError
        self.words += [library, home, function.__qualname__]

    def _visit_module(self, module: types.ModuleType) -> None:
        if library := _library_of(module.__name__):
            self.words += [library, module.__name__]
        elif "__getattr__" in vars(module) or type(module) is not types.ModuleType:
            raise _UnreadableError
        else:
            self._modules.append(module)

    def _visit_class(self, kind: type) -> None:
        if (library := _library_of(kind.__module__)) and not _is_made_for_a_caller(kind):
            self.words += [library, kind.__module__, kind.__qualname__]
        else:
            self._visit_all([type(kind), *kind.__bases__])
            self._visit_items({name: item for name, item in vars(kind).items() if name not in _BOOKKEEPING})

    def _visit_instance(self, value: Any) -> None:
        """By what pickle would keep of it. A tensor's data, and a module's parameters, may change at any time."""
        if isinstance(value, torch.Tensor):
            raise _UnreadableError
        try:
            state = value.__reduce_ex__(2)
        except Exception:
            raise _UnreadableError from None
        # Other recipes may name the object, and leave out what it holds.
        if isinstance(state, str) or not (state[0].__name__ == "__newobj__" or _library_of(type(value).__module__)):
            raise _UnreadableError
        # The first item rebuilds the object. The fourth and fifth are iterators over a container's items.
        self._visit_all([type(value), *state[1:3], *(tuple(items or ()) for items in state[3:5])])
        self.visit(getattr(value, "__dict__", None))  # `__getstate__` may have left some out

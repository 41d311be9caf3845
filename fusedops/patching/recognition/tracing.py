"""Runs a method on symbols, with stand-ins for all else that it can reach.

A stand-in notes what is read from it, and refuses to be written to. So a trace has no effect on the model, and code
that has any, or that asks for anything but a constant, a child or a known function, is not recognised.
"""

import builtins
import functools
import math
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fusedops.patching import bytecode
from fusedops.patching.recognition import facts, symbols
from fusedops.patching.recognition.algebra import INPUT, atom
from fusedops.patching.recognition.facts import MISSING, Binding, Fact
from fusedops.patching.recognition.symbols import Run, Symbol

_PLAIN = (type(None), bool, int, float, str, torch.dtype)
_PURE_BUILTINS = ("abs", "bool", "enumerate", "float", "int", "len", "list", "max", "min", "range", "tuple", "zip")
_SEQUENCES = (nn.Sequential, nn.ModuleList)


@dataclass
class Trace:
    run: Run
    result: Symbol | None
    facts: tuple[Fact, ...]
    bindings: tuple[Binding, ...]
    reads_outside: bool  # whether it read a setting that lies outside the module, such as a global flag
    called: dict[str, int]  # the index of each child whose code was traced, by its path
    layers: dict[str, str]  # the kind of each child that was called and not looked into
    parameters: dict[str, int]
    only_delegates: bool  # whether one child's `forward` did it all


def trace(module: nn.Module, method: str, run: Run, training: bool | None = None) -> Trace:
    """`training`, if given, is taken for that of every module."""
    tracer = _Tracer(module, run, training)
    result = None
    try:
        result = tracer.method(0, method)(symbols.given(run, INPUT, run.dtype))
        if type(result) is not Symbol:
            run.fail("it does not return one tensor")
        symbols.value_of(result)
    except Exception as error:  # from the user's code, which was not written for symbols
        run.failure = run.failure or f"it cannot be traced ({type(error).__name__})"
    finally:
        tracer.values.clear()  # the stand-ins form cycles, which must not keep the model alive
    result = None if run.failure else result
    only_delegates = result is not None and (INPUT, symbols.value_of(result)) in tracer.calls
    read = tuple(tracer.facts), tuple(tracer.bindings), tracer.reads_outside
    return Trace(run, result, *read, tracer.called, tracer.layers, tracer.parameters, only_delegates)


def _is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_constant, value))
    return type(value) in _PLAIN


def _is_code(value: Any) -> bool:
    return isinstance(value, (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, property))


class _Tracer:
    def __init__(self, module: nn.Module, run: Run, training: bool | None) -> None:
        self.run, self.training = run, training
        self.values: list[Any] = [module]
        self.paths: dict[int, str] = {0: ""}  # of the modules and tensors that lie in the module's own tree
        self.facts: list[Fact] = []
        self.bindings: list[Binding] = []
        self.reads_outside = False
        self.called: dict[str, int] = {}
        self.layers: dict[str, str] = {}
        self.parameters: dict[str, int] = {}
        self.calls: list[tuple[Any, Any]] = []  # the expressions into and out of each traced child
        self._attributes: dict[tuple[int, str], Any] = {}
        self._code: dict[int, Any] = {}  # one stand-in for each, so that `is` tells the truth
        self._builtins = {name: getattr(builtins, name) for name in _PURE_BUILTINS}
        self._builtins |= {"getattr": getattr, "hasattr": hasattr, "isinstance": self._isinstance}

    def note(self, owner: int, name: str, test: int, expected: Any, value: Any) -> int:
        self.facts.append(Fact(owner, name, test, expected))
        self.values.append(value)
        return len(self.facts)

    def attribute(self, owner: int, name: str) -> Any:
        if (owner, name) not in self._attributes:
            self._attributes[owner, name] = self._read(owner, name)
        if (value := self._attributes[owner, name]) is MISSING:
            raise AttributeError(name)
        return value

    def _read(self, owner: int, name: str) -> Any:
        holder = self.values[owner]
        is_module = isinstance(holder, nn.Module)
        value = facts.read(holder, name)
        if is_module and name == "training" and self.training is not None:
            value = self.training
        if value is MISSING and is_module and type(holder).__getattr__ is not nn.Module.__getattr__:
            self.run.fail(f"`{name}` is computed on demand")
        if _is_constant(value):
            self.note(owner, name, facts.EQUAL, value, value)
            return value
        if _is_code(value):
            self.note(owner, name, facts.SAME, value, value)
            return self._member(owner, name, value) if is_module and name not in vars(holder) else self.code(value)
        kind = facts.kind_of(value)
        test, expected = (facts.KIND, kind) if kind else (facts.CLASS, facts.stock_class(type(value)))
        index = self.note(owner, name, test, expected, value)
        if is_module and owner in self.paths:
            self.paths[index] = f"{self.paths[owner]}.{name}".removeprefix(".")
        if kind != "tensor":
            return _Object(self, index)
        if index not in self.paths or not value.is_floating_point():
            self.run.fail(f"it reads the tensor `{name}`")
        self.parameters[self.paths[index]] = index
        return symbols.given(self.run, atom("parameter", None, self.paths[index]), self.attribute(index, "dtype"))

    def _member(self, owner: int, name: str, value: Any) -> Any:
        """Binds what a module's class holds."""
        declared = next(
            vars(cls)[name] for cls in facts.stock_class(type(self.values[owner])).__mro__ if name in vars(cls)
        )
        if isinstance(declared, property):
            return self.code(declared.fget)(_Object(self, owner))
        if isinstance(declared, types.FunctionType):
            return self._bind(value, owner)
        return self.code(value)

    def method(self, owner: int, name: str) -> Callable[..., Any]:
        """The class's own, whatever wraps it on the instance."""
        function = getattr(facts.stock_class(type(self.values[owner])), name)
        self.note(owner, name, facts.METHOD, function, function)
        return self._bind(function, owner)

    def _bind(self, function: Any, owner: int) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.call_code(function, (_Object(self, owner), *args), kwargs)

    def bound(self, name: str, read: Callable[[], Any]) -> Any:
        """The stand-in for a global, or the like."""
        value = read()
        self.bindings.append(Binding(read, value))
        if value is MISSING:
            return self._builtins.get(name) or self.run.fail(f"it uses `{name}`")
        self.reads_outside |= not (_is_code(value) or isinstance(value, torch.dtype))
        return self._outside(name, value)

    def _outside(self, name: str, value: Any) -> Any:
        if _is_constant(value):
            return value
        if _is_code(value):
            return self.code(value)
        if isinstance(value, (Tensor, nn.Module)):
            self.run.fail(f"it uses `{name}`, which is not its own")
        self.reads_outside = True
        return _Object(self, self.note(facts.GIVEN, name, facts.SAME, value, value))

    def code(self, value: Any) -> Any:
        if value is math or getattr(value, "__self__", None) is math:
            return value
        if id(value) not in self._code:
            self._code[id(value)] = _Code(self, value)
        return self._code[id(value)]

    def call_code(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function in symbols.FUNCTIONS:
            return symbols.FUNCTIONS[function](*args, **kwargs)
        if not isinstance(function, types.FunctionType) or not bytecode.is_model_code(function):
            self.run.fail(f"it calls `{function.__name__}`")
        if bytecode.has_side_effects(function.__code__):
            self.run.fail(f"`{function.__name__}` imports, or assigns to a variable outside it")
        cells = {
            name: types.CellType(self.bound(name, functools.partial(getattr, cell, "cell_contents")))
            for name, cell in bytecode.cells_of(function).items()
        }

        def find_global(name: str) -> Any:
            return self.bound(name, functools.partial(function.__globals__.get, name, MISSING))

        copy = bytecode.copy_of(function, find_global, cells)
        copy.__defaults__ = tuple(self._outside("a default", value) for value in function.__defaults__ or ())
        copy.__kwdefaults__ = {name: self._outside(name, value) for name, value in (copy.__kwdefaults__ or {}).items()}
        return copy(*args, **kwargs)

    def call_object(self, index: int, args: Any, kwargs: Any) -> Any:
        value = self.values[index]
        if isinstance(value, types.MethodType):
            return self.attribute(index, "__func__")(self.attribute(index, "__self__"), *args, **kwargs)
        if type(value) is functools.partial and not value.args and all(map(_is_constant, value.keywords.values())):
            self.note(index, "args", facts.EQUAL, (), ())
            self.note(index, "keywords", facts.EQUAL, dict(value.keywords), None)
            return self.attribute(index, "func")(*args, **{**value.keywords, **kwargs})
        if not isinstance(value, nn.Module) or not self.paths.get(index):
            self.run.fail(f"it calls a {type(value).__name__} that is not one of its children")
        path = self.paths[index]
        if kind := facts.kind_of(value):
            (x,) = list(args) + list(kwargs.values())
            self.layers[path] = kind
            if kind == "dropout":
                return symbols.dropout(x, path, self.attribute(index, "inplace"))
            return symbols.linear(x, path) if kind == "linear" else symbols.layer_norm(x, path)
        if type(value).__call__ is not nn.Module.__call__:
            self.run.fail(f"`{path}` overrides `__call__`")
        self.called[path] = index
        before = symbols.value_of(args[0]) if len(args) == 1 and type(args[0]) is Symbol and not kwargs else None
        result = self.method(index, "forward")(*args, **kwargs)
        if type(result) is Symbol:
            self.calls.append((before, symbols.value_of(result)))
        return result

    def children(self, index: int) -> list[Any]:
        value = self.values[index]
        if not any(
            isinstance(value, cls)
            and type(value).__iter__ is cls.__iter__
            and type(value).__getitem__ is cls.__getitem__
            for cls in _SEQUENCES
        ):
            self.run.fail(f"it looks into a {type(value).__name__}")
        self.note(index, "", facts.CHILDREN, tuple(value._modules), None)
        return [self.attribute(index, name) for name in value._modules]

    def _isinstance(self, value: Any, classes: Any) -> bool:
        classes = classes if type(classes) is tuple else (classes,)
        real = tuple(_inside(cls)[1] if type(cls) is _Code else cls for cls in classes)
        if _is_constant(value):
            return isinstance(value, real)
        if type(value) is Symbol and all(cls is Tensor or not issubclass(cls, Tensor) for cls in real):
            return issubclass(Tensor, real)
        self.run.fail("it asks for the class of an object")


def _inside(stand_in: Any) -> tuple[_Tracer, Any]:
    state: tuple[_Tracer, Any] = object.__getattribute__(stand_in, "state")
    return state


class _StandIn:
    def __init__(self, tracer: _Tracer, subject: Any) -> None:
        object.__setattr__(self, "state", (tracer, subject))

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        _inside(self)[0].run.fail(f"it sets `{name}`")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> NoReturn:
        _inside(self)[0].run.fail("it compares objects")

    def __repr__(self) -> NoReturn:
        _inside(self)[0].run.fail("it formats an object")


class _Code(_StandIn):
    """For a function, a class or a Python module."""

    def __getattribute__(self, name: str) -> Any:
        tracer, value = _inside(self)
        if name.startswith("__"):
            tracer.run.fail(f"it reads `{name}`")
        if not hasattr(value, name):
            tracer.run.fail(f"it looks for `{name}`")
        return tracer.bound(name, functools.partial(getattr, value, name, MISSING))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracer, value = _inside(self)
        return tracer.call_code(value, args, kwargs)


class _Object(_StandIn):
    """For a module, a configuration or any other object, by the index of its fact."""

    def __getattribute__(self, name: str) -> Any:
        tracer, index = _inside(self)
        return tracer.run.fail(f"it reads `{name}`") if name.startswith("__") else tracer.attribute(index, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracer, index = _inside(self)
        return tracer.call_object(index, args, kwargs)

    def __bool__(self) -> bool:
        tracer, index = _inside(self)
        cls = type(tracer.values[index])
        return bool(tracer.children(index)) if hasattr(cls, "__len__") or hasattr(cls, "__bool__") else True

    def __iter__(self) -> Iterator[Any]:
        tracer, index = _inside(self)
        return iter(tracer.children(index))

    def __len__(self) -> int:
        tracer, index = _inside(self)
        return len(tracer.children(index))

    def __getitem__(self, position: Any) -> Any:
        tracer, index = _inside(self)
        return tracer.children(index)[position]

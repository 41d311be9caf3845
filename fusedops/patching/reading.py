"""The first half of a block's proof: that its code has no effect but its calls of torch, and what those depend on.

The code is read, and not run. Every value that it can reach must be a constant, a tensor of the module, a function that
a function mode sees, or a child or function that passes the same test. Each becomes a fact to check again.
"""

import builtins
import enum
import functools
import inspect
import numbers
import types
from collections import deque
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedops.patching import bytecode, facts
from fusedops.patching.facts import MISSING, Fact, Facts
from fusedops.patching.originals import is_native_operator, is_torchs
from fusedops.policy.guards import beyond_forward, is_replaced

_MOST_FACTS = 500  # a block has a few dozen, and modules that call each other would have no end of them
_PURE_BUILTINS = (isinstance, float, int, min, max, Tensor)
_CALL_MACHINERY = ("__call__", "_call_impl", "__getattr__", "__getattribute__")
# What an instruction can ask of a module that it holds, short of calling it.
_PROTOCOLS = ("__iter__", "__getitem__", "__len__", "__bool__", "__contains__", "__eq__")
_OPERATORS = ("__add__", "__radd__", "__iadd__", "__sub__", "__mul__", "__rmul__", "__imul__", "__truediv__", "__pow__")


class _Reached(NamedTuple):
    value: Any
    place: int | None  # its index in `Reading.values`; None if it does not belong to the module
    path: str


def is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))
    return value is None or (isinstance(value, (str, numbers.Real, torch.dtype)) and not callable(value))


def is_linear_layer(module: nn.Module) -> bool:
    """A guess, which includes wrappers such as LoRA's, and transformers' Conv1D. It shapes the report's reasons."""
    return "in_features" in vars(module) or "nf" in vars(module)


class Reading:
    """Walks `module`'s method and all that it can reach. The results are `facts`, their `values`, and any `refusal`.

    A registered block is checked by a trial instead. Its reading is not `strict`: it refuses little, and its facts say
    when the trial must be repeated.
    """

    def __init__(self, module: nn.Module, method: str, strict: bool = True) -> None:
        self.values: list[Any] = [module]
        self.refusal: str | None = None
        self.linear_layers: set[nn.Module] = set()
        self._strict, self._where = strict, ""  # the path of the child whose code is being read
        self._own: dict[tuple[int, str, bool], tuple[int, Fact]] = {}
        self._attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._variables: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self._used_attributes: set[str] = set()
        self._kept_modules: list[_Reached] = []
        self._facts_so_far: Facts | None = None
        self._seen: set[tuple[Any, int | None]] = set()
        # Breadth first, so that a refusal rests on few facts.
        self._pending: deque[tuple[types.FunctionType, _Reached | None]] = deque()

        root = _Reached(module, 0, "")
        self._check_class(root)
        self._add_method(root, method)
        if not strict:
            self._add_everything(root)
        while self._pending and len(self.values) < _MOST_FACTS:
            self._read_function(*self._pending.popleft())
        self._where = ""
        tensors = [id(value) for value in self.values if isinstance(value, Tensor)]
        if self._pending or len(set(tensors)) < len(tensors):
            self._refuse("it reads too much to check" if self._pending else "it reads one tensor under two names")
        self._check_used_attributes()
        self.facts = self._facts_so_far or self._facts()

    def _facts(self) -> Facts:
        own = tuple(fact for _, fact in self._own.values())
        return Facts(type(self.values[0]), own, tuple(self._attributes.values()), tuple(self._variables.values()))

    def _refuse(self, reason: str, always: bool = False) -> None:
        if self.refusal is None and (self._strict or always):
            if self._where and reason.startswith("it "):
                reason = f"`{self._where}` {reason[3:]}"
            self.refusal, self._facts_so_far = reason, self._facts()

    def _note(self, owner: _Reached, name: str, test: int, expected: Any, value: Any = None) -> _Reached:
        assert owner.place is not None
        key = owner.place, name, test >= facts.METHOD
        if key not in self._own:
            self._own[key] = len(self.values), Fact(owner.place, name, test, expected)
            self.values.append(value)
        return _Reached(value, self._own[key][0], f"{owner.path}.{name}".lstrip("."))

    def _static(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name, MISSING)
        self._attributes[id(owner), name] = owner, name, value
        return value

    def _read_function(self, function: types.FunctionType, owner: _Reached | None) -> None:
        code = bytecode.inspect_code(self._static(function, "__code__"), owner is not None)
        if is_torchs(function) and owner is None:
            return self._read_torch_function(function, code)
        self._where = owner.path if owner else ""
        if code.refusal:
            self._refuse(code.refusal)
        defaults = function.__defaults__ and self._static(function, "__defaults__")
        if not is_constant((*(defaults or ()), *(function.__kwdefaults__ or {}).values())):
            self._refuse("it has an argument whose default is not a constant")
        if unknown := sorted(name for name in code.attributes if name[0] == "_" or not hasattr(Tensor, name)):
            self._refuse(f"it reads `{unknown[0]}` of a value that cannot be checked")
        self._used_attributes |= code.attributes
        held = {self._follow(function, owner, chain) for chain in code.chains} - {None}
        if code.compares and len(held) > 1:  # no fact says whether two of them are one object
            self._refuse("it may compare two of its children or tensors")

    def _read_torch_function(self, function: types.FunctionType, code: bytecode.Code) -> None:
        """A mode sees its call. But it may go on to a function that the user has wrapped, as F.relu to torch.relu."""
        for root, names, _ in code.chains:
            is_public = root == bytecode.GLOBAL and len(names) == 2 and names[0] == "torch"
            if is_public and callable(inner := self._static(torch, names[1])) and not isinstance(inner, type):
                self._check_unwrapped(".".join(names), inner)

    def _check_unwrapped(self, path: str, function: Any) -> None:
        if not is_torchs(function):
            self._refuse(f"`{path}` has been replaced", always=True)

    def _follow(self, function: types.FunctionType, owner: _Reached | None, chain: bytecode.Chain) -> int | None:
        """Returns the place of the child or tensor that the code then holds, if it does."""
        names = list(chain.names)
        if chain.root == bytecode.SELF:
            assert owner is not None
            reached: _Reached | None = owner
        else:
            name = names.pop(0)
            reached = _Reached(self._variable(function, chain.root, name), None, name)
        while reached and names and not (isinstance(reached.value, Tensor) or is_constant(reached.value)):
            reached = self._attribute(reached, names.pop(0))
        self._used_attributes.update(names)
        if reached and isinstance(reached.value, Tensor) and any(not hasattr(Tensor, name) for name in names):
            self._refuse(f"it reads an attribute of `{reached.path}` that cannot be checked")
        if reached:
            self._use(reached, chain.is_kept)
        is_held = reached and chain.is_kept and not names and isinstance(reached.value, (Tensor, nn.Module))
        return reached.place if reached and is_held else None

    def _variable(self, function: types.FunctionType, root: str, name: str) -> Any:
        if root == bytecode.CLOSURE:
            cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
            return MISSING if cell == types.CellType() else self._static(cell, "cell_contents")
        value = function.__globals__.get(name, MISSING)
        self._variables[id(function.__globals__), name] = function.__globals__, name, value
        return getattr(builtins, name, MISSING) if value is MISSING else value

    def _attribute(self, owner: _Reached, name: str) -> _Reached | None:
        """None if there is no value to go on with."""
        path, cls = f"{owner.path}.{name}".lstrip("."), type(owner.value)
        is_module = isinstance(owner.value, nn.Module)
        inherited = inspect.getattr_static(cls, name, None)
        if is_module and owner.place is not None:
            self._static(cls, name)
            if type(inherited) is types.FunctionType:
                self._add_method(owner, name)
                return None
        if hasattr(inherited, "__get__") and cls is not functools.partial:
            self._refuse(f"it reads `{path}`, which runs code")
            return None
        if owner.place is None:
            reached = _Reached(self._static(owner.value, name), None, path)
            if (owner.value is torch or owner.value is F) and inspect.isroutine(reached.value):
                self._check_unwrapped(path, reached.value)
            return reached
        if name == "training" and not self._strict:  # a trial covers both modes
            return None
        value = facts.read(owner.value, name)
        if nn.parameter.is_lazy(value):
            self._note(owner, name, facts.CLASS, type(value))
            self._refuse(f"`{path}` is not initialised yet", always=True)
            return None
        if isinstance(value, Tensor):
            return self._note(owner, name, facts.TENSOR, value.shape, value)
        if isinstance(value, nn.Module):
            return self._child(owner, name, value)
        if type(value) is types.MethodType and value.__self__ is owner.value and _is_users(value.__func__):
            self._note(owner, name, facts.BOUND, value.__func__, value)
            self._add_function(value.__func__, owner)  # type: ignore[arg-type]
            return None
        if is_constant(value) or (cls is functools.partial and name == "keywords"):
            return self._note(owner, name, facts.EQUAL, dict(value) if isinstance(value, dict) else value, value)
        if isinstance(value, (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, enum.Enum)):
            return self._note(owner, name, facts.SAME, value, value)._replace(place=None)
        return self._note(owner, name, facts.CLASS, type(value), value)

    def _child(self, owner: _Reached, name: str, module: nn.Module) -> _Reached:
        extra = beyond_forward(module)
        child = self._note(owner, name, facts.MODULE, (type(module), extra), module)
        if extra:
            self._refuse(f"`{child.path}` {extra}", always=True)
        self._check_class(child)
        return child

    def _check_class(self, module: _Reached) -> None:
        cls = type(module.value)
        for name in _CALL_MACHINERY if module.place else _CALL_MACHINERY[2:]:
            method = getattr(cls, name)
            if method is not getattr(nn.Module, name) or not is_torchs(method):
                self._refuse(f"`{module.path or cls.__name__}` has a `{name}` of its own", always=name == "__call__")

    def _add_method(self, owner: _Reached, name: str) -> None:
        method = self._static(type(owner.value), name)
        # Two methods need no fact here: the one being proved, and a child's `forward`, which the child's fact covers.
        if self._seen and (name != "forward" or owner.place == 0):
            replaced = is_replaced(owner.value, name)
            self._note(owner, name, facts.METHOD, replaced)
            if replaced:
                self._refuse(f"`{name}` has been replaced", always=True)
        if type(method) is not types.FunctionType or (name != "forward" and name in vars(nn.Module)):
            self._refuse(f"it calls `{name}` of `{owner.path or 'the module'}`")
        else:
            self._add_function(method, owner)

    def _add_function(self, function: types.FunctionType, owner: _Reached | None) -> None:
        key = function, owner.place if owner else None
        if key not in self._seen:
            self._seen.add(key)
            self._pending.append((function, owner))

    def _use(self, reached: _Reached, is_kept: bool) -> None:
        value = reached.value
        if isinstance(value, (Tensor, nn.Module)) and reached.place is None:
            self._refuse(f"it uses `{reached.path}`, which is not part of the module")
        elif isinstance(value, nn.Module):
            self._use_module(reached, is_kept)
        elif type(value) is types.FunctionType and (value.__globals__ is vars(F) or not is_torchs(value)):
            # A trial's facts stop at the class's own package, beyond which there may be thousands of functions.
            package = type(self.values[0]).__module__.partition(".")[0]
            if self._strict or is_torchs(value) or str(value.__module__).partition(".")[0] == package:
                self._add_function(value, None)
        elif type(value) is functools.partial and is_constant((*value.args, *value.keywords.values())):
            for name in ("args", "keywords"):
                self._attribute(reached, name)
            if function := self._attribute(reached, "func"):
                self._use(function, is_kept=False)
        elif not (isinstance(value, Tensor) or _is_plain_member(value) or is_constant(value) or _is_pure(value)):
            self._refuse(f"it uses `{reached.path}`, which cannot be checked at each call")

    def _use_module(self, module: _Reached, is_kept: bool) -> None:
        cls = type(module.value)
        if is_linear_layer(module.value) and not any(module.value in each.modules() for each in self.linear_layers):
            self.linear_layers.add(module.value)
            if any(map(is_linear_layer, list(module.value.modules())[1:])):
                self._refuse(
                    f"`{module.path}` is a {cls.__module__}.{cls.__name__}, and not a plain linear layer", always=True
                )
        if module.place and cls.forward is not nn.Module.forward:
            self._add_method(module, "forward")
        if not is_kept or any(module.place == each.place for each in self._kept_modules):
            return
        self._kept_modules.append(module)
        if not all(is_torchs(getattr(cls, name, len)) for name in _PROTOCOLS):
            self._refuse(f"it holds `{module.path or 'the module'}`, whose class defines operators")
        elif hasattr(cls, "__getitem__"):
            self._add_children(module)

    def _add_children(self, module: _Reached) -> list[_Reached]:
        self._note(module, "", facts.CHILDREN, tuple(module.value._modules))
        reached = (self._attribute(module, name) for name in module.value._modules)
        children = [each for each in reached if each and isinstance(each.value, nn.Module)]
        for child in children:
            self._use_module(child, is_kept=True)
        return children

    def _add_everything(self, module: _Reached) -> None:
        """The registered function may read any setting, and bypass any child."""
        for name, value in vars(module.value).items():
            if name[:1] != "_" and is_constant(value):
                self._attribute(module, name)
        for name in module.value._parameters:
            self._attribute(module, name)
        for child in self._add_children(module):
            self._add_everything(child)

    def _check_used_attributes(self) -> None:
        """Attributes of local values were assumed to be torch's own tensor methods. Refuses where that may be false."""
        for name in sorted({*self._used_attributes, *_OPERATORS}):
            if callable(method := vars(Tensor).get(name)):
                self._check_unwrapped(f"Tensor.{name}", method)
            self._variables[id(Tensor), name] = vars(Tensor), name, vars(Tensor).get(name, MISSING)
        for module in self._kept_modules:
            if names := sorted(name for name in self._used_attributes if facts.read(module.value, name) is not MISSING):
                self._refuse(f"it may use `{names[0]}` of `{module.path or 'the module'}`")


def _is_plain_member(value: Any) -> bool:
    """Whether it is a member of an enum whose class defines no operator, such as `__call__`."""
    if not isinstance(value, enum.Enum):
        return False
    methods = (each for base in type(value).__mro__ for name, each in vars(base).items() if name.startswith("__"))
    return not any(type(each) is types.FunctionType and each.__module__ != "enum" for each in methods)


def _is_users(function: Any) -> bool:
    return type(function) is types.FunctionType and not is_torchs(function)


def _is_pure(value: Any) -> bool:
    is_maths = type(value) is types.BuiltinFunctionType and value.__module__ == "math"
    is_error = isinstance(value, type) and issubclass(value, Exception) and value.__module__ == "builtins"
    return is_maths or is_error or is_native_operator(value) or any(value is each for each in _PURE_BUILTINS)

"""A block's guards: the values that its proof relied on. They are checked before each fused call, compiled or not."""

from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedops.policy.guards import beyond_forward, is_replaced

MISSING = "<missing>"
_LAZY = nn.UninitializedParameter, nn.UninitializedBuffer  # these have no shape

# How a value is compared with the one that was read.
EQUAL, SAME, CLASS, TENSOR, MODULE, BOUND, METHOD, CHILDREN = range(8)


class Fact(NamedTuple):
    """That attribute `name` of `owner` passes `test`. Owner 0 is the module, and owner i the value of the i-th fact."""

    owner: int
    name: str
    test: int
    expected: Any


def read(owner: Any, name: str) -> Any:
    """As getattr, but it leaves a module's methods unbound and its properties unread."""
    if not isinstance(owner, nn.Module):
        return getattr(owner, name, MISSING)
    state = owner.__dict__
    if name in state:
        return state[name]
    if name in state["_modules"]:
        return state["_modules"][name]
    if name in state["_parameters"]:
        return state["_parameters"][name]
    if name in state["_buffers"]:
        return state["_buffers"][name]
    return getattr(type(owner), name, MISSING)


@dataclass(frozen=True)
class Facts:
    """All the facts of one proof. They hold no module and no tensor, so the layers of a model can share them."""

    cls: type
    own: tuple[Fact, ...]
    attributes: tuple[tuple[Any, str, Any], ...]  # of classes, functions and Python modules: (owner, name, value)
    variables: tuple[tuple[Any, str, Any], ...]  # (globals, name, value)

    def values_if_true(self, module: nn.Module) -> list[Any] | None:
        """The module and the value of each of its own facts, if all hold."""
        if type(module) is not self.cls:
            return None
        values: list[Any] = [module]
        for owner, name, test, expected in self.own:
            value = None if test >= METHOD else read(values[owner], name)
            if test == EQUAL:
                holds = type(value) is type(expected) and value == expected
            elif test == TENSOR:
                holds = isinstance(value, Tensor) and type(value) not in _LAZY and value.shape == expected
            elif test == MODULE:
                holds = type(value) is expected[0] and beyond_forward(value) == expected[1]
            elif test == SAME:
                holds = value is expected
            elif test == CLASS:
                holds = type(value) is expected
            elif test == BOUND:
                holds = type(value) is MethodType and value.__self__ is values[owner] and value.__func__ is expected
            elif test == METHOD:
                holds = is_replaced(values[owner], name) == expected
            else:
                holds = tuple(values[owner]._modules) == expected
            if not holds:
                return None
            values.append(value)
        for owner, name, expected in self.attributes:
            value = getattr(owner, name, MISSING)
            # A class method is bound anew each time that it is read, and Dynamo makes a tuple anew.
            if value is not expected and not (type(expected) in (tuple, MethodType) and value == expected):
                return None
        for variables, name, expected in self.variables:
            if variables.get(name, MISSING) is not expected:
                return None
        return values

    def values(self, module: nn.Module) -> list[Any]:
        """What `values_if_true` returns, without checking the facts."""
        values: list[Any] = [module]
        for owner, name, test, _ in self.own:
            values.append(None if test >= METHOD else read(values[owner], name))
        return values

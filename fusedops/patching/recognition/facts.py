"""What a traced method read on its way, which is read again before every fused call."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedops.nn._bypass import STOCK_CLASS

MISSING = "<missing>"
GIVEN = -1  # the owner of an object that was reached through a global or a closure

# How a value is compared with the one that was traced.
EQUAL, SAME, CLASS, KIND, CHILDREN, METHOD = range(6)


class Fact(NamedTuple):
    """An attribute of the module, whose index is 0, or of the value of an earlier fact, which count from 1."""

    owner: int
    name: str
    test: int
    expected: Any


class Binding(NamedTuple):
    """A global, a variable of a closure, or an attribute of a Python module."""

    read: Callable[[], Any]
    value: Any


def read(owner: Any, name: str) -> Any:
    """As getattr, but that it leaves a module's methods unbound and its properties unread."""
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
    return getattr(stock_class(type(owner)), name, MISSING)


def stock_class(cls: type) -> Any:
    return getattr(cls, STOCK_CLASS, cls)


def kind_of(value: Any) -> str | None:
    """What is never looked into. The fused block checks at each call that such a child computes what it should."""
    if isinstance(value, Tensor):
        return "tensor"
    if not isinstance(value, nn.Module):
        return None
    if isinstance(value, nn.Linear) or "in_features" in value.__dict__ or "nf" in value.__dict__:
        return "linear"
    if isinstance(value, nn.Dropout):
        return "dropout"
    return "layer_norm" if isinstance(value, nn.LayerNorm) else None


def _is_twin(value: Any, function: Any) -> bool:
    """Each layer may have a lambda of its own, made from the same line."""
    return (
        isinstance(value, FunctionType)
        and isinstance(function, FunctionType)
        and value.__code__ is function.__code__
        and not (value.__closure__ or value.__defaults__ or value.__kwdefaults__)
    )


def values_if_true(facts: tuple[Fact, ...], module: nn.Module) -> list[Any] | None:
    """The module and the value of each fact, if they all hold."""
    values: list[Any] = [module]
    for owner, name, test, expected in facts:
        if owner == GIVEN:
            value = expected
        elif test == METHOD:
            value = getattr(stock_class(type(values[owner])), name, MISSING)
        elif test == CHILDREN:
            value = tuple(values[owner]._modules)
        else:
            value = read(values[owner], name)
        if test == KIND:
            holds = kind_of(value) == expected
        elif test == CLASS:
            holds = stock_class(type(value)) is expected
        elif test in (SAME, METHOD):
            holds = value is expected or _is_twin(value, expected)
        else:
            holds = type(value) is type(expected) and value == expected
        if not holds:
            return None
        values.append(value)
    return values

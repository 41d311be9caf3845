"""What there is to patch in a module: methods that are whole blocks, and methods that make calls to redirect."""

import functools
import inspect
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from fusedops.patching import bytecode, calls, linears
from fusedops.patching.known_blocks import KNOWN_BLOCKS, Block, known_name
from fusedops.patching.recognition.facts import kind_of, stock_class
from fusedops.patching.recognition.plans import Plan, RecognisedBlock
from fusedops.patching.redirecting import reach
from fusedops.patching.registering import registered_block


def block_of(stock: type, method: str) -> Block:
    if method == "forward" and (registered := registered_block(stock)):
        return registered
    return KNOWN_BLOCKS[known] if (known := known_name(stock)) else _recogniser(stock, method)


@functools.cache
def _recogniser(stock: type, method: str) -> RecognisedBlock:
    return RecognisedBlock(method)


def prepare(module: nn.Module, blocks: Iterable[str]) -> None:
    """Traces a module that was loaded already patched, in case its first call is a compiled one."""
    for method in blocks:
        if isinstance(block := block_of(stock_class(type(module)), method), RecognisedBlock):
            block.resting_plans(module)


@functools.cache
def _own_methods(cls: Any) -> dict[str, types.FunctionType]:
    """Those that `forward` may call, and the others that were written beside it, such as a training step."""
    beside = [base for base in cls.__mro__ if "forward" in vars(base) and base is not nn.Module]
    pending = [name for base in beside for name in vars(base)]
    methods: dict[str, types.FunctionType] = {}
    while pending:
        name = pending.pop()
        function = inspect.getattr_static(cls, name, None)
        is_new = (
            name not in methods and not name.startswith("__") and (name == "forward" or name not in vars(nn.Module))
        )
        if is_new and isinstance(function, types.FunctionType):
            methods[name] = function
            pending += _names_in(function)
    return dict(sorted(methods.items()))


def _names_in(function: types.FunctionType) -> set[str]:
    inner = inspect.unwrap(function)
    return bytecode.names_in(inner.__code__) if isinstance(inner, types.FunctionType) else set()


@functools.cache
def _names_used(cls: type) -> frozenset[str]:
    return frozenset().union(*map(_names_in, _own_methods(cls).values()))


@dataclass
class Recognised:
    methods: tuple[str, ...] = ()
    covered: tuple[str, ...] = ()  # the children that those methods stand for, by path
    near_miss: str | None = None  # why it is no block, if it looks like one


def recognise(module: nn.Module) -> Recognised:
    stock, found = stock_class(type(module)), Recognised()
    if kind_of(module):
        return found
    for method in _unary_methods(stock):
        plans = _recogniser(stock, method).resting_plans(module)
        if matches := [plan for plan in plans if plan.block and not plan.only_delegates]:
            found.methods += (method,)
            found.covered += tuple(path for path, _ in matches[0].called)
        elif not any(plan.block for plan in plans) and _looks_like_a_block(module, method, plans[0]):
            found.near_miss = plans[0].reason
    return found


@functools.cache
def _unary_methods(cls: type) -> list[str]:
    def takes_one_input(function: types.FunctionType) -> bool:
        code = function.__code__
        return code.co_argcount >= 2 and code.co_argcount - len(function.__defaults__ or ()) <= 2

    return [name for name, function in _own_methods(cls).items() if takes_one_input(function)]


def _looks_like_a_block(module: nn.Module, method: str, plan: Plan) -> bool:
    """Only decides whether the report gives a reason."""
    if "RMSNorm" in type(module).__name__:
        return method == "forward"
    if "Attention" in type(module).__name__:
        return False
    linears = [child for child in module.modules() if kind_of(child) == "linear"]
    is_small = len(linears) in (2, 3) and all(
        kind_of(child) or not list(child.parameters()) for child in module.children()
    )
    return plan.linears > 0 and (is_small or (method != "forward" and plan.linears in (2, 3)))


def function_attributes(module: Any) -> dict[str, frozenset[str]]:
    """The attributes that the module's methods use, and that hold a function with calls to redirect."""
    stock = stock_class(type(module))
    values = {
        name: value for name, value in vars(module).items() if name in _names_used(stock) and not hasattr(stock, name)
    }
    if "loss_function" in _names_used(stock) and isinstance(getattr(stock, "loss_function", None), property):
        # Not through the property, which logs a warning when it falls back on the usual loss.
        return {"loss_function": frozenset([calls.LOSS])}
    # A closure may hold the module itself, which our caches would then keep alive.
    functions = {name: value for name, value in sorted(values.items()) if not getattr(value, "__closure__", None)}
    return {name: kinds for name, value in functions.items() if inspect.isroutine(value) and (kinds := reach(value))}


def kinds_of_call(module: nn.Module) -> set[str]:
    """Those that the module makes itself. A loss layer's counts too, so that its parent can defer the logits."""
    methods = _own_methods(stock_class(type(module))).values()
    kinds = set[str]().union(*function_attributes(module).values(), *map(reach, methods))
    if kind_of(module) == "linear":  # it keeps its class, and its parent makes the call
        kinds.discard(calls.LINEAR)
    has_loss_layer = any(isinstance(child, nn.CrossEntropyLoss) for child in module.children())
    return kinds | {calls.LOSS} if has_loss_layer and methods else kinds


def linear_layers(module: nn.Module, blocks: Iterable[str]) -> set[str]:
    """The children that are linear layers which may gain, and that a method other than `blocks` calls."""
    methods = _own_methods(stock_class(type(module)))
    called = set[str]().union(*(linears.called_on_self(methods[name]) for name in methods.keys() - set(blocks)))
    return {name for name in called if linears.may_gain(module._modules.get(name))}


def methods_calling(stock: type, layers: Iterable[str]) -> set[str]:
    return {name for name, each in _own_methods(stock).items() if not linears.called_on_self(each).isdisjoint(layers)}


def redirected_methods(stock: type, attributes: Iterable[str]) -> set[str]:
    """The methods that make calls to redirect, or that call one of `attributes`."""
    return {name for name, each in _own_methods(stock).items() if reach(each) or _names_in(each) & set(attributes)}

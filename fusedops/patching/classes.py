"""A block is patched by a change of its class, to a subclass of the same name that overrides a few methods.

A method stored on the instance would instead tie copies and `nn.DataParallel`'s replicas to the first module, in a
reference cycle.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fusedops.nn._bypass import STOCK_CLASS
from fusedops.nn._tools import is_being_compiled, refuse_script
from fusedops.nn._unfused_calls import watchers
from fusedops.patching import linears, logits
from fusedops.patching.finding import block_of, methods_calling, prepare, redirected_methods
from fusedops.patching.redirecting import redirected

PATCH = "_fusedops_patch"  # on a patched class: the arguments that made it

# What release 0.1.0 replaced, in the first of these that a class had.
_FIRST_RELEASES_METHODS = ("feed_forward_chunk", "ff_chunk", "forward")


Names = tuple[str, ...]


def patched_class(stock: type, blocks: Names = (), attributes: Names = (), layers: Names = ()) -> type:
    """Named are the methods to fuse whole, the attributes that hold a function to redirect, and the linear layers."""
    return _patched_class(stock, blocks, attributes, layers)


@functools.cache
def _patched_class(stock: Any, blocks: Names, attributes: Names, layers: Names) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_patched, (stock, blocks, attributes, layers), self.__getstate__()

    def set_state(self: nn.Module, state: Any) -> None:
        stock.__setstate__(self, state)
        prepare(self, blocks)

    def prepare_scriptable(self: nn.Module) -> None:
        refuse_script(self, patched=True)

    # `forward` is where the logits are deferred, whichever method or child then takes the loss.
    calling = redirected_methods(stock, attributes) | (set() if blocks else {"forward"})
    calling |= methods_calling(stock, layers) - set(blocks)
    return type(
        stock.__name__,
        (stock,),
        {
            **{name: _method(stock, name, name in blocks, name in calling, layers) for name in (*blocks, *calling)},
            **{name: _redirecting_property(stock, name) for name in attributes},
            **linears.stand_ins(layers),
            "__module__": stock.__module__,
            "__qualname__": stock.__qualname__,
            "__doc__": stock.__doc__,
            "__reduce_ex__": reduce,
            "__setstate__": set_state,
            "__prepare_scriptable__": prepare_scriptable,
            STOCK_CLASS: stock,
            PATCH: (stock, blocks, attributes, layers),
        },
    )


def _method(stock: type, name: str, is_block: bool, makes_calls: bool, layers: Names) -> Callable[..., Any]:
    block = block_of(stock, name) if is_block else None

    def unchanged(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(stock, name)(self, *args, **kwargs)

    @functools.lru_cache(maxsize=1)
    def copy_of(function: Any) -> Any:
        return redirected(linears.through_stand_ins(function, layers))

    def redirecting(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_being_compiled():
            return getattr(stock, name)(self, *args, **kwargs)
        function = copy_of(getattr(stock, name))
        if not watchers and logits.DROPS_LOGITS not in self.__dict__:
            return function(self, *args, **kwargs)
        return _run_attended(self, functools.partial(function, self, *args, **kwargs), name == "forward")

    original = functools.wraps(getattr(stock, name))(redirecting if makes_calls else unchanged)

    def fusing(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return block.run(self, original, *args, **kwargs)  # type: ignore[union-attr]

    method = functools.wraps(getattr(stock, name))(fusing) if is_block else original
    # torch.compile counts recompilations by code object, and every class would share this one.
    method.__code__ = method.__code__.replace()  # type: ignore[attr-defined]
    return method


def _run_attended(module: nn.Module, call: Callable[[], Any], is_forward: bool) -> Any:
    trains = module.training and torch.is_grad_enabled() and not torch.jit.is_tracing()
    if is_forward and trains and logits.DROPS_LOGITS in vars(module):
        call = functools.partial(logits.run_without_logits, module, call)
    if not watchers:
        return call()
    with watchers[-1].inside(module):
        return call()


def _redirecting_property(stock: type, name: str) -> property:
    """For `loss_function` in transformers, and for a function that a module keeps as an attribute."""
    inherited = inspect.getattr_static(stock, name, None)

    def get(self: nn.Module) -> Any:
        if isinstance(inherited, property):
            value = inherited.__get__(self)
        elif name in self.__dict__:
            value = self.__dict__[name]
        else:
            raise AttributeError(name)  # nn.Module then looks among the children
        return value if is_being_compiled() else redirected(value)

    def put(self: nn.Module, value: Any) -> None:
        if isinstance(inherited, property):
            inherited.__set__(self, value)
        else:
            self.__dict__[name] = value

    return property(get, put, lambda self: self.__dict__.pop(name))


def blank(cls: type) -> Any:
    return object.__new__(cls)


def _new_patched(stock: type, blocks: Names | None = None, attributes: Names = (), layers: Names = ()) -> nn.Module:
    """Pickles of patched models name this function: it must keep its name, its module and its arguments."""
    if blocks is None:
        blocks = (next(name for name in _FIRST_RELEASES_METHODS if hasattr(stock, name)),)
    return blank(patched_class(stock, tuple(name for name in blocks if hasattr(stock, name)), attributes, layers))


_new_patched.__module__ = "fusedops.nn.patching"


def rebased(cls: type, old: type, new: type) -> type:
    """`cls` with `new` for its ancestor `old`. FSDP and parametrizations put classes of their own on top of ours."""
    if cls is old:
        return new
    if not issubclass(cls, old):
        return cls
    return type(cls.__name__, tuple(rebased(base, old, new) for base in cls.__bases__), dict(vars(cls)))


def change_class(module: nn.Module, cls: type) -> None:
    old, module.__class__ = type(module), cls
    # A wrapper such as accelerate's keeps the bound method that it wraps on the instance.
    for name, value in list(vars(module).items()):
        if (
            inspect.ismethod(value)
            and value.__self__ is module
            and value.__func__ is getattr(old, value.__name__, None)
        ):
            vars(module)[name] = getattr(cls, value.__name__).__get__(module)

"""A block is patched by a change of its class, to a subclass of the same name that overrides one method.

A method stored on the instance would instead tie copies and `nn.DataParallel`'s replicas to the first module, in a
reference cycle.
"""

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from fusedops.nn._bypass import STOCK_CLASS
from fusedops.nn._tools import refuse_script
from fusedops.patching.known_blocks import KNOWN_BLOCKS, known_name


@functools.cache
def patched_class(stock: type) -> type:
    block = KNOWN_BLOCKS[str(known_name(stock))]
    original = getattr(stock, block.method)

    @functools.wraps(original)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        return block.run(self, original, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_patched, (stock,), self.__getstate__()

    def prepare_scriptable(self: nn.Module) -> None:
        refuse_script(self, patched=True)

    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    methods = {block.method: method, "__reduce_ex__": reduce, "__prepare_scriptable__": prepare_scriptable}
    return type(stock.__name__, (stock,), {**names, **methods, STOCK_CLASS: stock})


def blank(cls: type) -> Any:
    return object.__new__(cls)


def _new_patched(stock: type) -> nn.Module:
    """Pickles of patched models name this function: it must keep its name, its module and its argument."""
    return blank(patched_class(stock))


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

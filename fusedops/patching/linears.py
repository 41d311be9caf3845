"""Sends a method's calls of its own linear layers, `self.name(x)`, through `calls.linear_layer`.

The layers keep their class, by which quantisers and the like find them. The method runs as a copy in which each such
call names a stand-in on the patched class. Any other use of the layer, as in `checkpoint(self.name, x)`, is unchanged.
"""

import dis
import functools
import sys
import types
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from fusedops.nn import _device_rules, _size_rules
from fusedops.nn._bypass import LINEAR_LAYERS, widths
from fusedops.patching import bytecode, calls

_STAND_IN = "_fusedops_call_{}"
# From Python 3.12 on, the lowest bit of LOAD_ATTR's argument says that a call follows.
_FLAG_BITS = int(sys.version_info >= (3, 12))


def stand_ins(names: tuple[str, ...]) -> dict[str, Callable[..., Any]]:
    def stand_in(name: str) -> Callable[..., Any]:
        return lambda self, /, *args, **kwargs: calls.linear_layer(self, name, args, kwargs)

    return {_STAND_IN.format(name): stand_in(name) for name in names}


def may_gain(layer: Any) -> bool:
    """Whether it is a linear layer, and a wide one on a CPU where ours are faster. Others are spared the detour."""
    if f"{type(layer).__module__}.{type(layer).__name__}" not in LINEAR_LAYERS or not _device_rules.blas_is_slow():
        return False
    return min(widths(layer)) >= _size_rules.NARROWEST_LINEAR


def called_on_self(method: types.FunctionType) -> set[str]:
    inner = _decorated(method)
    return called_on_self(inner[1]) if inner else {site.argval for site in _call_sites(method.__code__)}


@functools.lru_cache(maxsize=8192)
def through_stand_ins(method: Any, names: tuple[str, ...]) -> Any:
    if type(method) is not types.FunctionType or called_on_self(method).isdisjoint(names):
        return method
    if inner := _decorated(method):
        cell = types.CellType(through_stand_ins(inner[1], names))
        return bytecode.variant_of(method, method.__code__, method.__globals__, {inner[0]: cell})
    code = method.__code__
    instructions, all_names = bytearray(code.co_code), (*code.co_names, *map(_STAND_IN.format, names))
    for site in _call_sites(code):
        if site.argval in names:
            argument = all_names.index(_STAND_IN.format(site.argval)) << _FLAG_BITS | _FLAG_BITS
            if argument < 256:  # or it would take a second instruction
                instructions[site.offset + 1] = argument
    code = code.replace(co_code=bytes(instructions), co_names=all_names)
    return bytecode.variant_of(method, code, method.__globals__, {})


def _decorated(function: types.FunctionType) -> tuple[str, types.FunctionType] | None:
    """The variable of a decorator's closure that holds the function which it wraps, and that function."""
    wrapped = getattr(function, "__wrapped__", None)
    if type(wrapped) is not types.FunctionType:
        return None
    filled = ((name, cell) for name, cell in bytecode.cells_of(function).items() if cell != types.CellType())
    return next(((name, wrapped) for name, cell in filled if cell.cell_contents is wrapped), None)


@functools.lru_cache(maxsize=1024)
def _call_sites(code: types.CodeType) -> tuple[dis.Instruction, ...]:
    """The instructions that look up a method of the first argument, in order to call it."""
    instructions = list(dis.get_instructions(code))
    if not code.co_argcount or code.co_varnames[0] in _assigned(instructions):
        return ()
    return tuple(
        site
        for load, site in pairwise(instructions)
        if load.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST"))
        and _variables(load)[-1] == code.co_varnames[0]
        and (site.opname == "LOAD_METHOD" or (site.opname == "LOAD_ATTR" and (site.arg or 0) & _FLAG_BITS))
        and not site.is_jump_target
    )


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """Python 3.13 joins two loads or stores into one instruction."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _assigned(instructions: list[dis.Instruction]) -> Iterator[str]:
    for each in instructions:
        if each.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            yield from _variables(each)[: each.opname.count("STORE")]

"""Sends a method's calls of attention, dropout and the other functions in `calls` there, and changes nothing else.

The method runs as a copy of its own code, in which the names that lead to those functions lead to ours. So the scope is
the text of the method and its helpers, not the time of a call: whatever checkpointing runs again meets the same
functions as it did the first time. No other call of torch's pays anything, as it would under a TorchFunctionMode.
"""

import builtins
import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import nn

from fusedops.patching import bytecode, calls

# How many decorators and helper functions may lie between a method and the call.
DEPTH = 6

_ATTENTION_TABLE = ("transformers.modeling_utils", "AttentionInterface")
_LOSS_LAYER = nn.CrossEntropyLoss
_MULTI_HEAD_ATTENTION = ("multi_head_attention_forward", "_in_projection_packed", "_in_projection")


def reach(value: Any, depth: int = DEPTH) -> frozenset[str]:
    """The kinds of call that a call of `value` may make, and that `redirected(value)` sends elsewhere."""
    if id(value) in calls.REPLACEMENTS:
        return frozenset([calls.REPLACEMENTS[id(value)][0]])
    if value is _LOSS_LAYER:
        return frozenset([calls.LOSS])
    if _is_attention_table(value):
        return frozenset([calls.ATTENTION])
    if type(value) is types.FunctionType and depth > 0:
        return frozenset().union(*_leads(value, depth).values())
    return frozenset()


def redirected(value: Any, depth: int = DEPTH) -> Any:
    if id(value) in calls.REPLACEMENTS:
        return calls.REPLACEMENTS[id(value)][1]
    if type(value) is types.FunctionType:
        return _redirected_function(value, depth) or value
    if value is _LOSS_LAYER:
        return _LossLayerMaker()
    return _AttentionTable(value) if _is_attention_table(value) else value


def _is_attention_table(value: Any) -> bool:
    return (type(value).__module__, type(value).__name__) == _ATTENTION_TABLE


@functools.lru_cache(maxsize=8192)
def _leads(function: types.FunctionType, depth: int) -> dict[tuple[bool, tuple[str, ...]], frozenset[str]]:
    """The dotted names in a function that reach something, and whether each starts at a global."""
    is_torchs_attention = function.__globals__ is vars(F) and function.__name__ in _MULTI_HEAD_ATTENTION
    if not (bytecode.is_model_code(function) or is_torchs_attention):
        return {}
    if not bytecode.can_be_copied(function.__code__):
        return {}
    leads, compared, cells = {}, set(), bytecode.cells_of(function)
    for use in bytecode.uses(function.__code__):
        value, count = function.__globals__.get(use.names[0]), 1
        if not use.is_global:
            value = None
            with contextlib.suppress(ValueError):  # of a cell that is not yet filled
                value = cells[use.names[0]].cell_contents
        while isinstance(value, types.ModuleType) and count < len(use.names):
            value, count = vars(value).get(use.names[count]), count + 1
        # A function names itself to tell a tensor subclass or a mode what is being called.
        if value is not function and (kinds := reach(value, depth - 1)):
            leads[use.is_global, use.names[:count]] = kinds
            if use.is_compared and count == len(use.names):
                compared.add((use.is_global, use.names))
    return {lead: kinds for lead, kinds in leads.items() if lead not in compared}


@functools.lru_cache(maxsize=8192)
def _redirected_function(function: types.FunctionType, depth: int) -> types.FunctionType | None:
    if depth == 0 or not (leads := _leads(function, depth)):
        return None
    real_globals, real_builtins = function.__globals__, vars(builtins)
    views = _views([names for is_global, names in leads if is_global], depth - 1)

    def find_global(name: str) -> Any:
        if name not in real_globals:
            return real_builtins[name]
        return views[name](real_globals[name]) if name in views else real_globals[name]

    cells = {
        name: types.CellType(view(bytecode.cells_of(function)[name].cell_contents))
        for name, view in _views([names for is_global, names in leads if not is_global], depth - 1).items()
    }
    return bytecode.copy_of(function, find_global, cells)


def _views(leads: list[tuple[str, ...]], depth: int) -> dict[str, Callable[[Any], Any]]:
    """For the first name of each lead, a function from what the name now holds to what the copy sees."""

    def view(rests: list[tuple[str, ...]]) -> Callable[[Any], Any]:
        if not rests:
            return functools.partial(redirected, depth=depth)
        inner = _views(rests, depth)
        return functools.lru_cache(maxsize=1)(lambda module: _module_view(module, inner))

    firsts = {names[0] for names in leads}
    return {first: view([names[1:] for names in leads if names[0] == first and names[1:]]) for first in firsts}


def _module_view(module: Any, views: dict[str, Callable[[Any], Any]]) -> Any:
    class View:
        def __getattribute__(self, name: str) -> Any:
            return views[name](getattr(module, name)) if name in views else getattr(module, name)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(module, name, value)

    return View()


class _AttentionTable:
    """For transformers' table of attention functions."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __getitem__(self, name: str) -> Any:
        return redirected(self._table[name])

    def __contains__(self, name: str) -> bool:
        return name in self._table

    def get_interface(self, *args: Any, **kwargs: Any) -> Any:
        return redirected(self._table.get_interface(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._table, name)


class _LossLayerMaker:
    """For `nn.CrossEntropyLoss`, which many models make anew in each call."""

    def __call__(self, *args: Any, **kwargs: Any) -> nn.Module:
        from fusedops.patching.classes import patched_class  # which imports this file

        layer = _LOSS_LAYER(*args, **kwargs)
        layer.__class__ = patched_class(_LOSS_LAYER)
        return layer

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, _LOSS_LAYER)

    def __getattr__(self, name: str) -> Any:
        return getattr(_LOSS_LAYER, name)

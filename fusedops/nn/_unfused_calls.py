"""Warns of a block that ran unfused, and remembers why for `patch`'s report.

A call is noted once it has returned, so that a wrong one raises the original code's error and nothing else.
"""

import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import nn
from torch.compiler import is_dynamo_compiling

from fusedops._torch import traced_as_constant


class _LastCall(NamedTuple):
    obstacle: str
    is_in_module: bool  # then the report can see for itself whether it is still there


class Watcher(Protocol):
    def block_ran(self, module: nn.Module, obstacle: str | None) -> None: ...

    def inside(self, module: nn.Module) -> AbstractContextManager[None]:
        """Surrounds a method whose calls are redirected."""

    def call(self, kind: str, obstacle: str | None) -> AbstractContextManager[None]:
        """Surrounds one of those calls."""


watchers: list[Watcher] = []  # while `compare` runs a step
_warned: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_last_calls: "weakref.WeakKeyDictionary[nn.Module, _LastCall]" = weakref.WeakKeyDictionary()


def note_unfused(module: nn.Module, obstacle: str, own_obstacle: Callable[[Any], str | None]) -> None:
    """`own_obstacle` finds what stands in the way of every call of a module.

    Each module warns once. Python's default filter then shows one warning for all layers with the same obstacle.
    """
    if not is_dynamo_compiling():
        _tell_watchers(module, obstacle)
        last = _last_calls.get(module)
        if last is None or last.obstacle != obstacle:
            _last_calls[module] = _LastCall(obstacle, own_obstacle(module) is not None)
        if module in _warned:
            return
        _warned.add(module)
    _warn(f"fusedops: {type(module).__name__} runs unfused, because {obstacle}")


def note_left_alone(module: nn.Module, reason: str) -> None:
    """For a call that has nothing to gain, and so is worth no warning."""
    if not is_dynamo_compiling():
        _tell_watchers(module, reason)


def forget_unfused(module: nn.Module) -> None:
    if not is_dynamo_compiling():
        _tell_watchers(module, None)
        if _last_calls:
            _last_calls.pop(module, None)


def _tell_watchers(module: nn.Module, obstacle: str | None) -> None:
    for watcher in watchers:
        watcher.block_ran(module, obstacle)


def last_call_obstacle(module: nn.Module) -> str | None:
    last = _last_calls.get(module)
    return None if last is None or last.is_in_module else f"in its last call, {last.obstacle}"


@traced_as_constant
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)

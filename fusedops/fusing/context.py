"""What a trace learns beside its graph, and how it refuses."""

import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fusedops.fusing.graph import Node, Source
from fusedops.fusing.sizes import Axis, Size

if TYPE_CHECKING:
    from fusedops.fusing.arrays import Array

_PACKAGES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent))


class Unsupported(BaseException):
    """It becomes a DeclarationError. It is no Exception, so that a `try` in the traced function lets it through."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        if context := active.get():
            context.refusals.append(self)


# A number's value in one call, from the values of the sizes' and the attributes' names.
Evaluator = Callable[[Mapping[str, Any]], Any]


class Condition(NamedTuple):
    """What a call's sizes and attributes must satisfy."""

    holds: Evaluator
    message: str


@dataclass(eq=False)
class Context:
    calls: list[str] = field(default_factory=list)  # the function's calls of torch, which identify it
    conditions: dict[str, Condition] = field(default_factory=dict)  # by their C++
    checks: list[tuple[str, "Array"]] = field(default_factory=list)  # an error's text, and a count that must be zero
    histories: list[tuple[Size, ...]] = field(default_factory=list)  # [T, *state], of the states worth storing
    written: set[Node | Source] = field(default_factory=set)  # what is computed so far, for later writes to share
    attributes: set[str] = field(default_factory=set)  # those of type int, which may be negative
    refusals: list[Unsupported] = field(default_factory=list)  # a bare `except:` may have caught them
    has_float64: bool = False
    uses_rest_size: bool = False  # whether a result depends on how many elements `...` has
    # Inside a scan's step: its loop variable, and what marks the tensors that it makes.
    time: Axis | None = None
    step: object = None
    is_in_call: bool = False  # of a table's function, whose own calls of torch are real
    is_grad_enabled: bool = True


active: ContextVar[Context | None] = ContextVar("fuse", default=None)


def current() -> Context:
    if (context := active.get()) is None:
        raise RuntimeError("this tensor or size was made while fuse traced a function, and has no value outside it")
    return context


def _is_standard(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names


def is_users(frame: FrameType) -> bool:
    return not (frame.f_code.co_filename.startswith(_PACKAGES) or _is_standard(frame))


def is_called_by_user(frame: FrameType) -> bool:
    """Directly, or through the standard library, as isinstance(eps, numbers.Real) goes."""
    while _is_standard(frame) and frame.f_back:
        frame = frame.f_back
    return is_users(frame)


def names_in(code: object) -> list[str]:
    """The globals and attributes that a function's code names, with its inner functions'."""
    if not isinstance(code, CodeType):
        return []
    return [*code.co_names, *(name for each in code.co_consts for name in names_in(each))]


def require(size: Size, reason: str) -> None:
    """That the size is not negative. Where that depends on the call, the kernel checks it."""
    if size.constant < 0 and all(factor < 0 for _, factor in size.terms):
        raise Unsupported(f"{reason} needs {size} >= 0")
    if size.constant < 0 or any(factor < 0 for _, factor in size.terms):
        require_at_call(size, reason)


def require_at_call(size: Size, reason: str) -> None:
    condition = Condition(lambda names: size.value_for(names) >= 0, f"{reason} needs {size} >= 0")
    current().conditions.setdefault(f"{size.cpp} >= 0", condition)

"""Remembers how each module's calls went: for warnings, for the report, and for checkpointing's second run."""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fusedops._torch import checkpoint_region, saved_tensor_hooks, traced_as_constant

T = TypeVar("T")


@dataclass(frozen=True)
class Declined:
    """What a block gives in place of a result, when its original code must run."""

    reason: str


@dataclass
class Outcomes:
    block_ran: bool = False
    obstacle: str | None = None  # why the block ran unfused in its last call
    is_in_module: bool = False  # whether the obstacle lay in the module, so the report can check it again
    has_warned: bool = False
    calls: dict[tuple[str, str | None], None] = field(default_factory=dict)  # an ordered set of (kind, obstacle)
    logits: str | None = None  # what became of the logits in the last step


_outcomes: "weakref.WeakKeyDictionary[nn.Module, Outcomes]" = weakref.WeakKeyDictionary()


def of(module: nn.Module) -> Outcomes:
    return _outcomes.get(module) or _outcomes.setdefault(module, Outcomes())


def forget(module: nn.Module) -> None:
    _outcomes.pop(module, None)


def note_block(module: nn.Module, obstacle: str | None) -> None:
    """For a call that ran fused, or that had nothing to gain and so is worth no warning."""
    if not is_dynamo_compiling():
        outcomes = of(module)
        outcomes.block_ran, outcomes.obstacle, outcomes.is_in_module = True, obstacle, False


def note_call(module: nn.Module, kind: str, obstacle: str | None) -> None:
    """For a call of torch's that the module made."""
    of(module).calls[kind, obstacle] = None


def note_unfused(module: nn.Module, obstacle: str, own_obstacle: Callable[[Any], str | None]) -> None:
    """To be called once the original code has returned, so that a wrong call gives its error and no warning.

    `own_obstacle(module)` says why the module cannot run fused whatever its input, or None.
    """
    if not is_dynamo_compiling() and of(module).obstacle != obstacle:
        note_block(module, obstacle)
        of(module).is_in_module = own_obstacle(module) is not None
    warn_once(module, obstacle)


def warn_once(module: nn.Module, obstacle: str) -> None:
    """Python's default filter then shows one warning for all layers with the same obstacle."""
    if not is_dynamo_compiling():
        if of(module).has_warned:
            return
        of(module).has_warned = True
    _warn(f"fusedops: {type(module).__name__} runs unfused, because {obstacle}")


@traced_as_constant
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def last_call_obstacle(module: nn.Module) -> str | None:
    last = of(module)
    return f"in its last call, {last.obstacle}" if last.obstacle and not last.is_in_module else None


# By checkpointed region, and by the pack hook of each later run of it: each module's verdicts, in order.
_first_runs: "weakref.WeakKeyDictionary[Any, dict[int, list[Any]]]" = weakref.WeakKeyDictionary()
_later_runs: "weakref.WeakKeyDictionary[Any, dict[int, list[Any]]]" = weakref.WeakKeyDictionary()


def is_checkpointing() -> bool:
    """Whether this is a run of non-reentrant checkpointing."""
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def as_in_first_run(module: nn.Module, judge: Callable[..., T], *args: Any) -> T | str:
    """Returns `judge(module, *args)`, the verdict on whether to run fused. A string is a reason not to.

    The second run of non-reentrant checkpointing must save the same tensors as the first, even if a hook has come or
    gone between them. So it gets the first run's verdict.
    """
    if not torch.is_grad_enabled() or is_dynamo_compiling() or not is_checkpointing():
        return judge(module, *args)
    pack = saved_tensor_hooks()[0]
    region, is_first = checkpoint_region(pack)
    if region is None:
        return "it is checkpointed in a way that fusedops does not know"
    verdicts = _first_runs.setdefault(region, defaultdict(list))
    if is_first:
        verdicts[id(module)].append(judge(module, *args))
        return verdicts[id(module)][-1]
    if pack not in _later_runs:
        _later_runs[pack] = {key: each[::-1] for key, each in verdicts.items()}
    pending = _later_runs[pack].get(id(module))
    return pending.pop() if pending else judge(module, *args)

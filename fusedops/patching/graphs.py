"""What an entry does while Dynamo traces it. Dynamo turns every value that we read into a guard of the graph."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from fusedops._torch import count_function_modes, function_mode_at, traced_as_constant, without_torch_function
from fusedops.patching import calls, encoder, scope
from fusedops.patching.originals import is_torchs
from fusedops.policy import outcomes
from fusedops.policy.outcomes import Declined
from fusedops.policy.tools import wants_stock_code

# torch's Python functions, by identity, since Dynamo does not show their globals.
_KEYS = {getattr(F, key): key for key in (*calls.ANSWERS, calls.MULTI_HEAD_ATTENTION) if isinstance(key, str)}
_KEYS = {function: key for function, key in _KEYS.items() if is_torchs(function)}


class GraphScope(TorchFunctionMode):
    """The mode for compiled code. It answers no call during a graph break, which checkpointing may rerun without it."""

    def __init__(self, is_inside_node: bool = False) -> None:
        self.is_inside_node = is_inside_node

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_inside_node or is_dynamo_compiling():
            key = _KEYS.get(function, function)
            if key in calls.ANSWERS:
                return calls.answer(None, key, function, args, kwargs)
            if key is calls.MULTI_HEAD_ATTENTION and _allow_attention_in_graph():
                return _multi_head_attention(*args, **kwargs)
        return scope.pass_on_in_graph(function, args, kwargs)


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Dynamo makes one node of torch's function, as it does of this. AOTAutograd then traces the calls inside."""
    assert scope.redispatch is not None
    with GraphScope(is_inside_node=True):
        return scope.redispatch(F.multi_head_attention_forward, (), args, kwargs)


@traced_as_constant
def _allow_attention_in_graph() -> bool:
    """This is done on first use, because it imports Dynamo, which takes seconds."""
    torch.compiler.allow_in_graph(_multi_head_attention)
    return scope.redispatch is not None


@traced_as_constant
def _is_exporting() -> bool:
    """Evaluated outside Dynamo, since torch 2.11's Dynamo traces `is_exporting()` as always True."""
    return torch.compiler.is_exporting()


def _mode_types() -> list[type]:
    return [type(function_mode_at(index)) for index in range(count_function_modes())]


def _has_users_mode() -> bool:
    return any(not kind.__module__.startswith(("torch.", "fusedops.")) for kind in _mode_types())


def scope_for(module: nn.Module, patch: Any) -> Any:
    if patch.role == scope.FAST_PATH and encoder.may_take_fast_path(module, (), {}):
        return without_torch_function() if GraphScope in _mode_types() else contextlib.nullcontext()
    is_needless = GraphScope in _mode_types() or _has_users_mode() or _is_exporting()
    return contextlib.nullcontext() if is_needless else GraphScope()


def run_block(module: nn.Module, patch: Any, name: str, args: Any, kwargs: Any) -> Any:
    """NotImplemented if the method must run."""
    if name not in patch.blocks or name in patch.displaced or _has_users_mode() or wants_stock_code(patched=True):
        return NotImplemented
    block = patch.blocks[name]
    found: list[Any] = []
    verdict = block.judge(module, args, kwargs, found)
    out = Declined(verdict) if isinstance(verdict, str) else block.run(module, verdict, args, kwargs, found)
    if not isinstance(out, Declined):
        return out
    if block.is_worth_a_warning(out.reason):
        outcomes.warn_once(module, out.reason)
    return NotImplemented

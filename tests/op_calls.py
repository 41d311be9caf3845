"""Shows which of our operators really ran."""

import contextlib
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import TorchDispatchMode

SEES_INNER_CALLS = hasattr(torch.overrides, "redispatch_function")  # torch 2.11 shows no call inside another


@dataclass
class Call:
    op: object
    args: tuple
    kwargs: dict
    result: object


class RecordCalls(TorchDispatchMode):
    """Records each call that reaches a fusedops kernel, those of grad ops included."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if "fusedops" in op.namespace:
            self.calls.append(Call(op, args, kwargs or {}, result))
        return result

    def count(self, name):
        """The number of forward calls of the operators whose names start with `name`."""
        names = [call.op._opname for call in self.calls]
        return sum(found.startswith(name) and "grad" not in found for found in names)


@contextlib.contextmanager
def profiled_calls():
    """Fills a list, on leaving, with the profiler's events for our ops. Unlike a mode, it changes no call's path."""
    events = []
    with torch.autograd.profiler.profile() as profile:
        yield events
    events.extend(event for event in profile.function_events if "fusedops" in event.name)

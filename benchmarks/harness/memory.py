"""Memory that a call takes from torch's allocator."""

import itertools
import os
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

MIB = 2**20


def saved_bytes(forward: Callable[[], object], given: Iterable[Tensor]) -> int:
    """The storage that `forward` keeps for backward, beside that of the `given` tensors."""
    storages = {}

    def record(tensor: Tensor) -> Tensor:
        # Holding the storage keeps its address from being used again.
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        forward()
    for tensor in given:
        storages.pop(tensor.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """The most memory held at once during a call, beyond what was held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))

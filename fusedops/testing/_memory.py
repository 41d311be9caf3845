"""The most memory that a call takes from torch's allocator."""

import itertools
import os
from collections.abc import Callable

import torch

MIB = 2**20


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
    assert profile is not None and profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))

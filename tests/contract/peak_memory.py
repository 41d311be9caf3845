"""`python -m tests.contract.peak_memory WORKLOAD THREADS` prints by how many bytes one pass raises resident memory.

Torch's allocator does not see the kernels' scratch memory, so this asks Linux, in a process that has done nothing else.
"""

import functools
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tests.contract.case import all_cases

# Left alone, glibc gives threads heaps of their own, and keeps or returns freed memory by the order of the calls.
STEADY_MALLOC = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}


@dataclass(frozen=True)
class Workload:
    case: str
    sizes: dict
    backward: bool = True
    # The shapes of random tensors that replace the case's own.
    shapes: dict = field(default_factory=dict)


PAIRS = {"batch": 16, "length": 2048, "width": 32, "heads": 4, "head_width": 8}
LONG = {"batch": 1, "length": 8192, "width": 64, "heads": 2, "head_width": 64, "pair_bias": False}
WORKLOADS = {
    "pair_bias": Workload("gate_attention", PAIRS),
    "pair_bias_wide_heads": Workload("gate_attention", PAIRS | {"batch": 4, "width": 128, "head_width": 32}),
    "pair_bias_and_mask": Workload(
        "gate_attention", PAIRS | {"length": 1024}, shapes={"attn_mask": (16, 1, 1024, 1024)}
    ),
    "long_heads": Workload("gate_attention", LONG),
    "long_heads_inference": Workload("gate_attention", LONG, backward=False),
    "many_rows_inference": Workload(
        "gate_attention", {"batch": 512, "length": 128, "width": 128, "heads": 4}, backward=False
    ),
    "feedforward": Workload("feedforward", {"batch": 8, "length": 1024, "width": 1024, "hidden": 2048}),
    "gru_layer": Workload("gru_layer", {"batch": 128, "length": 64, "width": 512}),
}


def status_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])


def growth_of(action):
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = status_bytes("VmRSS")
    action()
    return status_bytes("VmHWM") - before


def measure(workload, threads):
    case = next(case for case in all_cases() if case.name == workload.case)
    small = case.function(**case.arguments(dtype=torch.float32))
    small.backward(torch.ones_like(small))  # loads the library, and what autograd imports late
    arguments = case.arguments(dtype=torch.float32, **workload.sizes)
    for name, shape in workload.shapes.items():
        arguments[name] = torch.randn(shape, requires_grad=True)
    if workload.backward:
        torch.set_num_threads(2)  # or the forward pass would already have given every thread its scratch memory
        out = case.function(**arguments)
        action = functools.partial(out.backward, torch.ones_like(out))
    else:
        action = torch.no_grad()(lambda: case.function(**arguments))
    torch.set_num_threads(threads)
    torch.ones(threads << 16).add_(1)  # starts the pool, whose stacks are not ours
    return growth_of(action)


if __name__ == "__main__":
    print(measure(WORKLOADS[sys.argv[1]], int(sys.argv[2])))

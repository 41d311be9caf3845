"""Where torch raises for some values of a tensor, the forward's kernel counts those elements, and then raises too."""

import torch

from fusedops.fusing.arrays import Array, joined, pointwise, rearranged, reduced, writes_of
from fusedops.fusing.context import current
from fusedops.fusing.graph import Source, constant, where


def require_all(holds: Array, message: str) -> None:
    failures = pointwise(lambda truth: where(truth, 0, constant(1)), [holds], torch.float32, "bool")
    current().checks.append((message, total_of(failures)))


def total_of(counts: Array) -> Array:
    context = current()
    uses_rest_size = context.uses_rest_size  # no result depends on this sum
    total = reduced("sum", counts, range(len(counts.shape)), keepdim=False)
    context.uses_rest_size = uses_rest_size
    return total


def failure_counts() -> Source | None:
    """An output of the kernel that is none of the op's, with one element for each of the trace's checks."""
    if not (checks := current().checks):
        return None
    counts = joined([rearranged(count, [None]) for _, count in checks], 0)
    return Source("output", counts.shape, "real", writes=writes_of(counts))

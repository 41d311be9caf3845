"""Memory that a call takes from torch's allocator."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fusedops.testing._memory import MIB, peak_bytes

__all__ = ["MIB", "peak_bytes", "saved_bytes"]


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

"""What the feed-forward layers need to divide their hidden width among the ranks of a process group."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fusedops.ops._sharding import Sum, check_group


class Uncopied:
    """A process group cannot be copied, so the copies of a layer share it."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self.group = group

    def __deepcopy__(self, memo: Any) -> "Uncopied":
        return self


def keep_own_shard(owner: str, firsts: Sequence[nn.Linear], last: nn.Linear, group: "dist.ProcessGroup") -> Uncopied:
    """Cuts whole layers, so that ranks with one seed get different shards, at the scale of the whole."""
    check_group(owner, group)
    if last.in_features < group.size():
        raise ValueError(f"{owner}: the hidden width, {last.in_features}, is less than the {group.size()} ranks")
    cuts = [(layer, name, 0) for layer in firsts for name in ("weight", "bias")]
    for layer, name, axis in (*cuts, (last, "weight", 1)):
        if (whole := getattr(layer, name)) is not None:
            shard = whole.detach().tensor_split(group.size(), axis)[group.rank()]
            setattr(layer, name, nn.Parameter(shard.clone(memory_format=torch.contiguous_format)))
    for layer in firsts:
        layer.out_features = last.in_features = len(layer.weight)
    if last.bias is not None:
        nn.init.zeros_(last.bias)  # the same on every rank, however each was seeded
    return Uncopied(group)


def summed(last: nn.Linear, hidden: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """The result of the whole last layer, from this rank's part of its input."""
    partial = last(hidden)
    bias = 0 if last.bias is None else last.bias.to(partial.dtype)
    total: Tensor = Sum.apply(partial - bias, group) + bias  # every rank's layer added it
    return total


def may_drop(layer: nn.Module) -> bool:
    """The operator draws seeds only then, and unfused code must leave the generator where the operator would."""
    return (
        bool(layer.training and 0 < layer.p < 1)
        if isinstance(layer, nn.Dropout)
        else not isinstance(layer, nn.Identity)
    )


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if is_cpu else [device], device_type=device.type):
        (torch.default_generator if is_cpu else torch.get_device_module(device)).manual_seed(seed)
        yield

"""The two ends of work that is sharded over a process group: one all-reduce each way."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Sum(torch.autograd.Function):
    """Sums over the group. Every rank then holds the whole gradient already."""

    @staticmethod
    def forward(x: Tensor, group: "dist.ProcessGroup") -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        # torch 2.11's Dynamo gives zero gradients to a Function whose result was written in place.
        return total.clone() if torch.compiler.is_compiling() else total

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.group = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return Share.apply(grad, ctx.group), None


class Share(Sum):
    """Hands a replicated tensor to sharded work, whose gradients must then be summed."""

    @staticmethod
    def forward(x: Tensor, group: "dist.ProcessGroup") -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return Sum.apply(grad, ctx.group), None


def check_group(function: str, group: Any) -> None:
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{function}: `process_group` must be a ProcessGroup that has this rank, got {group!r}")

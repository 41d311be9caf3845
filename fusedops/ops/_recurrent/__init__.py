"""What the recurrent operators share. A layer's parameters come as a `Direction` for each of its directions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Direction(NamedTuple):
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    weight_hr: Tensor | None = None


def directions_of(forward: Sequence[Any], reverse: Sequence[Any]) -> list[Direction]:
    return [Direction(*each) for each in (forward, reverse) if each[0] is not None and each[1] is not None]


def promoted(result: Tensor, *addends: Tensor | None) -> Tensor:
    """Undo autocast where unfused code would: it lowers only the products, so a float32 addend keeps the state wide."""
    for addend in addends:
        if addend is not None and addend.dtype != result.dtype:
            result = result.to(torch.promote_types(result.dtype, addend.dtype))
    return result

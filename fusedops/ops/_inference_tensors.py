"""Autograd cannot save a tensor that was made in inference mode. Unfused code adds a mask or a bias without saving it,
where an operator saves it to recompute from, and so needs a copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def savable(arguments: Sequence[Any]) -> Sequence[Any]:
    """An op's arguments, with copies of the inference tensors if the call is to be recorded."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return arguments
    for value in arguments:
        if isinstance(value, Tensor) and value.is_inference():
            break
    else:
        return arguments
    if not any(isinstance(value, Tensor) and value.requires_grad for value in arguments):
        return arguments
    return [_copy(value) if isinstance(value, Tensor) and value.is_inference() else value for value in arguments]


def _copy(tensor: Tensor) -> Tensor:
    """Axes that were expanded stay so: a mask may stand for a whole attention matrix."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor  # the op refuses it by name
    stored = tuple(slice(None if stride else 1) for stride in tensor.stride())
    return tensor[stored].clone().expand(tensor.shape)

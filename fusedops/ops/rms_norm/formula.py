"""The RMS norm's op in ordinary torch ops."""

import torch
from torch import Tensor


def rms_norm(input: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    out = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)
    return (out if weight is None else out * weight).to(input.dtype)

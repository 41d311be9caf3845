"""Layer norm: two reductions over a row, whose results are used again."""

import torch
from torch import Tensor

import fusedops


@fusedops.fuse("x: [..., C], weight: [C], bias: [C] -> [..., C]")
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-5) -> Tensor:
    mean = x.mean(-1, keepdim=True)
    variance = x.var(-1, keepdim=True, correction=0)
    return (x - mean) * torch.rsqrt(variance + eps) * weight + bias

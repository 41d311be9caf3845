"""An op with an optional input, and an output that is saved for the backward and hidden from the caller."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops

ops = fusedops.load("rms_norm_example", [Path(__file__).with_suffix(".cpp")])


def reference(x: Tensor, weight: Tensor | None = None) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps=1e-6)


x, weight = torch.randn(3, 4), torch.rand(4)
weight_gradient = torch.func.grad(lambda weight, row: ops.rms_norm(row, weight).sum())
print("the weight's gradient for each row", torch.vmap(weight_gradient, in_dims=(None, 0))(weight, x), sep="\n")

fusedops.testing.check_op(ops.rms_norm, x, reference=reference)
fusedops.testing.check_op(ops.rms_norm, x, weight, reference=reference)

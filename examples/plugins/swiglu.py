"""An op written with at::Tensor."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import fusedops

ops = fusedops.load("swiglu_example", [Path(__file__).with_suffix(".cpp")])


def reference(x: Tensor) -> Tensor:
    gate, value = x.tensor_split(2, -1)
    return F.silu(gate) * value


print(ops.swiglu(torch.arange(6.0)))

fusedops.testing.check_op(ops.swiglu, torch.randn(3, 8), reference=reference)

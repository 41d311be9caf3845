"""An elementwise op with a double gradient."""

from pathlib import Path

import torch
import torch.nn.functional as F

import fusedops

ops = fusedops.load("softplus_example", [Path(__file__).with_suffix(".cpp")])

x = torch.linspace(-2, 2, 5)
slope = torch.func.grad(ops.softplus)
print("softplus ", ops.softplus(x))
print("slope    ", torch.vmap(slope)(x))
print("curvature", torch.vmap(torch.func.grad(slope))(x))

fusedops.testing.check_op(ops.softplus, torch.randn(3, 4), beta=2.0, reference=F.softplus)

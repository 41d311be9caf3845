"""An op over a list, whose output shape needs a Python function."""

from pathlib import Path

import torch
from torch import Tensor

import fusedops

ops = fusedops.load("concat_example", [Path(__file__).with_suffix(".cpp")])


@ops.concat.set_infer
def concat_shape(xs: list[Tensor], axis: int) -> Tensor:
    sizes = list(xs[0].shape)
    sizes[axis] = sum(x.shape[axis] for x in xs)
    return xs[0].new_empty(sizes)


print(ops.concat([torch.zeros(2, 1), torch.ones(2, 3)], axis=1))

parts = [torch.randn(2, width, 3) for width in (1, 4, 2)]
fusedops.testing.check_op(ops.concat, parts, -2, reference=torch.cat)

"""An op whose output size depends on the data."""

from functools import partial
from pathlib import Path

import torch

import fusedops

ops = fusedops.load("run_lengths_example", [Path(__file__).with_suffix(".cpp")])

tokens = torch.tensor([7, 7, 7, 2, 5, 5, 7])
values, counts = ops.run_lengths(tokens)
print(f"{tokens.tolist()} has the values {values.tolist()}, {counts.tolist()} times")

fusedops.testing.check_op(ops.run_lengths, tokens, reference=partial(torch.unique_consecutive, return_counts=True))

import torch
from hypothesis import strategies as st

import fusedops
from fusedops.ops._dropout import keep_mask
from tests.contract.case import Case, Mistake


def function(input, p, seed, training=True):
    """Only with a seed can a result be compared, so the public function runs where there is none."""
    if seed is None:
        return fusedops.nn.functional.dropout(input, p, training)
    return torch.ops.fusedops.dropout(input, seed.to(input.device), p)


def reference(input, p, seed, training=True):
    if seed is None:
        return torch.nn.functional.dropout(input, p, training)
    return input * keep_mask((input.numel(),), p, seed).view(input.shape).to(input.device) / (1 - p)


def make(batch=2, length=3, width=8, p=0.25):
    return {"input": torch.randn(batch, length, width, dtype=torch.float64), "p": p, "seed": torch.tensor(5)}


CASES = [
    Case(
        name="dropout",
        function=function,
        reference=reference,
        make=make,
        variants={"plain": {}},
        # Across a vector, a stretch of random bits, and a thread's least share.
        sizes=st.fixed_dictionaries({"length": st.sampled_from([1, 3, 70]), "width": st.integers(1, 300)}),
        data="input",
        weights=(),
        mistakes=[
            Mistake(lambda a: {"p": 1.5, "seed": None}, "between 0 and 1, but got 1.5"),
            Mistake(lambda a: {"p": -0.5}, "dropout: .*`rate` must be between 0 and 1, got -0.5"),
        ],
        dropout={"seed": None, "p": 0.25},
        devices=("cpu",),
    )
]

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from fusedops.ops.linear.layer import linear
from tests.contract.case import Case, Mistake


def make(batch=2, length=3, width=8, outputs=5, biased=True):
    arguments = {
        "input": torch.randn(batch, length, width, dtype=torch.float64),
        "weight": torch.randn(outputs, width, dtype=torch.float64) / max(width, 1) ** 0.5,
    }
    return arguments | ({"bias": torch.randn(outputs, dtype=torch.float64)} if biased else {})


CASES = [
    Case(
        name="linear",
        function=linear,
        reference=F.linear,
        make=make,
        variants={"biased": {}, "bare": {"biased": False}, "one_output": {"outputs": 1}},
        # Across the products for few rows and for little depth, a tile, a panel and a block of the depth.
        sizes=st.fixed_dictionaries(
            {
                "length": st.sampled_from([1, 2, 7, 17, 70]),
                "width": st.sampled_from([1, 3, 17, 65, 800]),
                "outputs": st.sampled_from([1, 3, 16, 67, 300]),
            }
        ),
        data="input",
        weights=("weight",),
        mistakes=[
            Mistake(lambda a: {"weight": a["weight"][:, :-1]}, r"linear: .*`weight`.*\[5, 7\]"),
            Mistake(lambda a: {"bias": a["bias"][:-1]}, r"linear: .*`bias`.*\[4\]"),
        ],
        devices=("cpu",),
    )
]

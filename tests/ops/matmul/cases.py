import torch
from hypothesis import strategies as st

from fusedops.ops.matmul import ops
from tests.contract.case import Case, Mistake


def make(batch=2, length=3, width=8, outputs=5, heads=None):
    leading = (batch,) if heads is None else (batch, heads)
    return {
        "input": torch.randn(*leading, length, width, dtype=torch.float64),
        "other": torch.randn(*leading, width, outputs, dtype=torch.float64) / max(width, 1) ** 0.5,
    }


CASES = [
    Case(
        name="matmul",
        function=ops.matmul,
        reference=torch.matmul,
        make=make,
        variants={"bmm": {}, "heads": {"heads": 3}},
        # Threads split each product, or take whole ones.
        sizes=st.fixed_dictionaries(
            {
                "batch": st.sampled_from([1, 2, 3, 9]),
                "length": st.sampled_from([1, 2, 7, 70]),
                "width": st.sampled_from([1, 3, 17, 300]),
                "outputs": st.sampled_from([1, 3, 16, 131]),
            }
        ),
        data="input",
        weights=(),
        mistakes=[
            Mistake(lambda a: {"other": a["other"][:, :-1]}, r"matmul: .*`other`.*\[2, 7, 5\]"),
            Mistake(lambda a: {"other": a["other"][:1]}, r"matmul: .*`other`.*\[1, 8, 5\]"),
        ],
        devices=("cpu",),
    )
]

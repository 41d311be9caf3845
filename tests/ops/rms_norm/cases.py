import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import fusedops
from tests.contract.case import Case, Mistake


def make(batch=2, length=3, width=8, weighted=True, heads=(), eps=None):
    shape = (*heads, width)
    arguments = {
        "input": torch.randn(batch, length, *shape, dtype=torch.float64),
        "normalized_shape": shape,
        "eps": eps,
    }
    return arguments | ({"weight": 1 + torch.randn(shape, dtype=torch.float64) / 4} if weighted else {})


# Rows cross a block and a run of the weight's sums. Widths cross a vector, a bundle, a warp, a run of a row's sums, and
# what a CUDA block holds in registers.
SIZES = st.fixed_dictionaries(
    {
        "batch": st.sampled_from([1, 2]),
        "length": st.sampled_from([1, 3, 16, 17, 35]),
        "width": st.sampled_from([5, 8, 15, 16, 17, 63, 64, 65, 257, 2049, 4096, 4107]),
        "weighted": st.booleans(),
        "eps": st.sampled_from([None, 0.1]),
    }
)

CASES = [
    Case(
        name="rms_norm",
        function=fusedops.nn.functional.rms_norm,
        reference=F.rms_norm,
        make=make,
        variants={"weighted": {}, "bare": {"weighted": False, "eps": 0.1}, "two_axes": {"heads": (3,)}},
        sizes=SIZES,
        data="input",
        weights=("weight",),
        transpose=lambda name, weight: weight.t().contiguous().t(),
        mixes_dtypes=True,
        mistakes=[
            Mistake(lambda a: {"input": a["input"][..., :-1]}, r"rms_norm: .*=\[8\], `input` .* got \[2, 3, 7\]"),
            Mistake(lambda a: {"input": [1.0]}, r"rms_norm: `input` must be a tensor, got list"),
            Mistake(lambda a: {"weight": a["weight"][None]}, r"rms_norm: Expected weight .* \[8\], got \[1, 8\]"),
            Mistake(lambda a: {"weight": 1.0}, r"rms_norm: `weight` must be a tensor or None, got float"),
            Mistake(lambda a: {"normalized_shape": 8}, r"rms_norm: `normalized_shape` must be a list .* got int"),
            Mistake(lambda a: {"eps": "small"}, r"rms_norm.*eps.*str"),
        ],
    )
]

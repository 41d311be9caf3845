import functools

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import fusedops
from tests.contract.case import Case, Mistake


def targets(batch, length, classes):
    """Every third is ignored. With no classes, all are."""
    target = torch.randint(max(classes, 1), (batch, length))
    target.view(-1)[2::3] = -100
    return target if classes else torch.full_like(target, -100)


def class_weights(weighted, like, classes):
    """Exact in every dtype. They are made here since the suite would ask for the gradient of a tensor."""
    return ((torch.arange(classes, device=like.device) % 5 + 1) / 4).to(like.dtype) if weighted else None


def loss_of_logits(function, input, target, weighted=False, **options):
    """[batch, length, classes], as a language model has them."""
    weight = class_weights(weighted, input, input.shape[-1])
    return function(input.flatten(0, 1), target.flatten(), weight, **options)


def loss_of_head(function, input, linear_weight, target, weighted=False, **options):
    weight = class_weights(weighted, input, linear_weight.shape[0])
    return function(input.flatten(0, 1), linear_weight, target.flatten(), weight=weight, **options)


def unfused_head(input, linear_weight, target, linear_bias=None, **options):
    return F.cross_entropy(F.linear(input, linear_weight, linear_bias), target, **options)


def make_logits(batch=2, length=3, width=8, **options):
    input = 2 * torch.randn(batch, length, width, dtype=torch.float64)
    return {"input": input, "target": targets(batch, length, width), **options}


def make_head(batch=2, length=3, width=8, classes=23, bias=False, **options):
    arguments = {
        "input": torch.randn(batch, length, width, dtype=torch.float64),
        "linear_weight": torch.randn(classes, width, dtype=torch.float64) / max(width, 1) ** 0.5,
        "target": targets(batch, length, classes),
    }
    return arguments | options | ({"linear_bias": torch.randn(classes, dtype=torch.float64)} if bias else {})


OPTIONS = {
    "batch": st.sampled_from([1, 2]),
    "weighted": st.booleans(),
    "reduction": st.sampled_from(["mean", "sum", "none"]),
    "label_smoothing": st.sampled_from([0.0, 0.125]),
}
# Classes cross a vector, a bundle, a warp, a run, and a CUDA block's first round.
LOGIT_SIZES = st.fixed_dictionaries(
    OPTIONS
    | {
        "length": st.sampled_from([1, 4, 9]),
        "width": st.sampled_from([5, 8, 15, 16, 17, 63, 64, 65, 257, 1025, 2049, 4107]),
    }
)
HEAD_SIZES = st.fixed_dictionaries(
    OPTIONS
    | {
        "length": st.sampled_from([1, 4, 9, 25, 50]),
        "width": st.sampled_from([3, 16, 17, 65]),
        "classes": st.sampled_from([5, 16, 17, 65, 257, 1201]),
        "bias": st.booleans(),
    }
)

CASES = [
    Case(
        name="cross_entropy",
        function=functools.partial(loss_of_logits, fusedops.nn.functional.cross_entropy),
        reference=functools.partial(loss_of_logits, F.cross_entropy),
        make=make_logits,
        variants={
            "mean": {},
            "smoothed": {"weighted": True, "label_smoothing": 0.125, "reduction": "sum"},
            "each_row": {"weighted": True, "reduction": "none"},
        },
        sizes=LOGIT_SIZES,
        data="input",
        weights=(),
        mistakes=[
            Mistake(lambda a: {"target": a["target"][:1]}, r"input batch_size \(6\) to match target batch_size \(3\)"),
            Mistake(lambda a: {"reduction": "most"}, r"most is not a valid value for reduction"),
            Mistake(lambda a: {"label_smoothing": 2.0}, r"label_smoothing must be between 0.0 and 1.0. Got: 2"),
            Mistake(lambda a: {"ignore_index": "none"}, r"cross_entropy.*ignore_index.*str"),
        ],
    ),
    Case(
        name="linear_cross_entropy",
        function=functools.partial(loss_of_head, fusedops.nn.functional.linear_cross_entropy),
        reference=functools.partial(loss_of_head, unfused_head),
        make=make_head,
        variants={
            "mean": {},
            "smoothed": {"bias": True, "weighted": True, "label_smoothing": 0.125, "reduction": "sum"},
            "each_row": {"bias": True, "reduction": "none"},
        },
        sizes=HEAD_SIZES,
        data="input",
        weights=("linear_weight",),
        mistakes=[
            Mistake(lambda a: {"input": a["input"][..., 1:]}, r"linear_cross_entropy: .*linear_weight.* got 7 and 8"),
            Mistake(lambda a: {"linear_bias": a["input"][0, 0]}, r"linear_bias shape \(23,\), got \(8,\)"),
            Mistake(lambda a: {"linear_bias": 1.0}, r"`linear_bias` must be a tensor or None, got float"),
            Mistake(lambda a: {"target": a["target"][:1]}, r"input batch_size \(6\) to match target batch_size \(3\)"),
            Mistake(lambda a: {"reduction": "most"}, r"most is not a valid value for reduction"),
        ],
    ),
]

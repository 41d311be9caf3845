"""A softmax and its gradient as Triton kernels. Without a GPU they run in Triton's interpreter."""

import os

import torch
from torch import Tensor

import fusedops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import triton  # noqa: E402
import triton.language as tl  # noqa: E402


# One program for each row, which must fit in a block. Sums are float32.
@triton.jit
def softmax_rows(xs: tl.tensor, outs: tl.tensor, width: int, scale: float, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    scores = tl.where(inside, tl.load(xs + at, mask=inside).to(tl.float32) * scale, -float("inf"))
    weights = tl.exp(scores - tl.max(scores, axis=0))
    tl.store(outs + at, weights / tl.sum(weights, axis=0), mask=inside)


@triton.jit
def softmax_grad_rows(
    outs: tl.tensor, grad_outs: tl.tensor, grad_xs: tl.tensor, width: int, scale: float, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    out = tl.load(outs + at, mask=inside, other=0).to(tl.float32)
    grad_out = tl.load(grad_outs + at, mask=inside, other=0).to(tl.float32)
    tl.store(grad_xs + at, scale * out * (grad_out - tl.sum(out * grad_out, axis=0)), mask=inside)


def launch(kernel: triton.JITFunction, *tensors: Tensor, scale: float) -> Tensor:
    """The tensors arrive contiguous, with their shapes checked and their device current."""
    result = torch.empty_like(tensors[0])
    if result.numel():
        width = result.shape[-1]
        kernel[(result.numel() // width,)](*tensors, result, width, scale, BLOCK=triton.next_power_of_2(width))
    return result


def forward(x: Tensor, scale: float) -> Tensor:
    if x.dtype == torch.float64:
        raise TypeError("softmax: the kernels compute in float32, and take no float64")
    return launch(softmax_rows, x, scale=scale)


def backward(out: Tensor, grad_out: Tensor, scale: float) -> Tensor:
    return launch(softmax_grad_rows, out, grad_out, scale=scale)


softmax = fusedops.define(
    "triton_example::softmax",
    inputs=["x: [..., N]"],
    outputs=["out: [..., N]"],
    attrs=["scale: float = 1"],
    batched=True,
    grad={"inputs": ["out", "Grad(out)"], "outputs": ["Grad(x)"], "attrs": ["scale: float"], DEVICE: backward},
    **{DEVICE: forward},
)
softmax.set_formula(lambda x, scale: torch.softmax(x * scale, -1))

x = torch.randn(2, 5, device=DEVICE)
print("rows sum to", softmax(x, scale=0.5).sum(-1))
fusedops.testing.check_op(softmax, x, scale=0.5)

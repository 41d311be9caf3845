"""`torch.nn.functional.linear` on our GEMM. It fuses nothing, so only `patch` uses it, where torch's BLAS is slow."""

from typing import Any

import torch
from torch import Tensor

from fusedops._torch import forward_mode_active, transforms_active
from fusedops.ops._builtin import builtin
from fusedops.ops.linear import formula

_ops = builtin("linear")
_ops.linear.set_formula(formula.linear)


class _FrozenLinear(torch.autograd.Function):
    """Like torch, this does not keep an input that only the weight's gradient would read."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(weight)
        return _ops.linear(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, Tensor | None]:
        (weight,) = ctx.saved_tensors
        grad_bias = grad_out.sum_to_size(weight.shape[0]) if ctx.needs_input_grad[2] else None
        return linear(grad_out, weight.t()), None, grad_bias


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_frozen = torch.is_grad_enabled() and not (weight.requires_grad or transforms_active() or forward_mode_active())
    # Copied once here, and not again for the backward pass.
    out: Tensor = (_FrozenLinear.apply if is_frozen else _ops.linear)(input.contiguous(), weight, bias)
    return out

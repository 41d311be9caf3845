"""A linear layer on our kernels. Its backward leaves out the rows whose gradient is zero."""

from typing import Any

import torch
from torch import Tensor

from fusedops._torch import forward_mode_active, transforms_active
from fusedops.ops import matmul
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
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (weight,) = ctx.saved_tensors
        needs_input, _, needs_bias = ctx.needs_input_grad
        grad_input = matmul.ops.live_rows_matmul(grad_out, weight) if needs_input else None
        return grad_input, None, grad_out.sum_to_size(weight.shape[0]) if needs_bias else None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The arguments are plain tensors of one dtype: [..., K], [N, K] and [N]."""
    is_frozen = (
        not weight.requires_grad
        and torch.is_grad_enabled()
        and (input.requires_grad or (bias is not None and bias.requires_grad))
        and not (transforms_active() or forward_mode_active())
    )
    # Copied once here, and not again for the backward pass.
    out: Tensor = (_FrozenLinear.apply if is_frozen else _ops.linear)(input.contiguous(), weight, bias)
    return out

"""`torch.nn.functional.linear` on our GEMM. It fuses nothing, so only `patch` uses it, where torch's BLAS is slow."""

from torch import Tensor

from fusedops.ops._builtin import builtin
from fusedops.ops.linear import formula
from fusedops.runtime.torch_private import transforms_active

_ops = builtin("linear")
_ops.linear.set_formula(formula.linear)
_ops.frozen_linear.set_formula(formula.linear)


@_ops.frozen_linear.set_grad
def _frozen_linear_grad(weight: Tensor, grad_out: Tensor) -> tuple[Tensor, None, None]:
    """For higher derivatives. Taken through the formula, they would need the input to be kept."""
    return grad_out @ weight, None, None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # A transform's tensor does not say whether an outer transform wants its gradient.
    is_frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad) or transforms_active())
    # Copied once here, and not again for the backward pass.
    out: Tensor = (_ops.frozen_linear if is_frozen else _ops.linear)(input.contiguous(), weight, bias)
    return out

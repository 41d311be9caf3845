"""Rules of elementwise functions. They read `out`, which keeps its dependence on the input."""

from torch import Tensor


def tanh_grad(out: Tensor, grad_out: Tensor) -> Tensor:
    """The gradient of x in out = tanh(x)."""
    return grad_out * (1 - out * out).conj()


def exp_grad(out: Tensor, grad_out: Tensor) -> Tensor:
    """The gradient of x in out = exp(x)."""
    return grad_out * out.conj()


def sqrt_grad(out: Tensor, grad_out: Tensor) -> Tensor:
    """The gradient of x in out = sqrt(x). It is infinite at 0, or NaN if `grad_out` is 0 there too."""
    return grad_out * 0.5 / out.conj()

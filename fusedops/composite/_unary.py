"""Rules of elementwise functions. They read `out`, which keeps its dependence on the input."""

from torch import Tensor


def tanh_grad(out: Tensor, grad_out: Tensor) -> Tensor:
    """The gradient of x in `out = tanh(x)`: `grad_out * (1 - out * out)`."""
    return grad_out * (1 - out * out).conj()


def exp_grad(out: Tensor, grad_out: Tensor) -> Tensor:
    """The gradient of x in `out = exp(x)`: `grad_out * out`."""
    return grad_out * out.conj()


def sqrt_grad(out: Tensor, grad_out: Tensor) -> Tensor:
    """The gradient of x in `out = sqrt(x)`: `grad_out * 0.5 / out`. At 0 it is infinite, or NaN if `grad_out` is 0."""
    return grad_out * 0.5 / out.conj()

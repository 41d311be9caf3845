"""Rules of broadcasting arithmetic."""

from collections.abc import Sequence

from torch import Tensor

Pair = tuple[Tensor | None, Tensor | None]
_BOTH = (True, True)


def unbroadcast(t: Tensor, shape: Sequence[int]) -> Tensor:
    """Sum `t` over the axes along which a tensor of this shape was broadcast to it."""
    return t.sum_to_size(tuple(shape))


def add_grad(x: Tensor, y: Tensor, grad_out: Tensor, axis: int = -1, needs: Sequence[bool] = _BOTH) -> Pair:
    """The gradients of x and y in `x + y`: `grad_out` twice.

    Each is summed back to its operand's shape, or is None where `needs` is false. `axis=-1` is NumPy's broadcasting.
    `axis=k` lines up the first axis of the operand of lower rank with axis k of the other.
    """
    return (
        _reduced(grad_out, x, y, axis) if needs[0] else None,
        _reduced(grad_out, y, x, axis) if needs[1] else None,
    )


def subtract_grad(x: Tensor, y: Tensor, grad_out: Tensor, axis: int = -1, needs: Sequence[bool] = _BOTH) -> Pair:
    """The gradients of x and y in `x - y`: `grad_out` and `-grad_out`. Otherwise like `add_grad`."""
    return (
        _reduced(grad_out, x, y, axis) if needs[0] else None,
        -_reduced(grad_out, y, x, axis) if needs[1] else None,
    )


def multiply_grad(x: Tensor, y: Tensor, grad_out: Tensor, axis: int = -1, needs: Sequence[bool] = _BOTH) -> Pair:
    """The gradients of x and y in `x * y`: `grad_out * y` and `grad_out * x`. Otherwise like `add_grad`."""
    return (
        _reduced(grad_out * _aligned(y, x, axis).conj(), x, y, axis) if needs[0] else None,
        _reduced(grad_out * _aligned(x, y, axis).conj(), y, x, axis) if needs[1] else None,
    )


def divide_grad(
    x: Tensor, y: Tensor, out: Tensor, grad_out: Tensor, axis: int = -1, needs: Sequence[bool] = _BOTH
) -> Pair:
    """The gradients in `out = x / y`: `grad_out / y` and `-grad_out * out / y`. Otherwise like `add_grad`."""
    divisor = _aligned(y, x, axis)
    return (
        _reduced(grad_out / divisor.conj(), x, y, axis) if needs[0] else None,
        # x / y^2 would overflow or underflow sooner than out / y.
        -_reduced(grad_out * (out / divisor).conj(), y, x, axis) if needs[1] else None,
    )


def _aligned_shape(operand: Tensor, other: Tensor, axis: int) -> tuple[int, ...]:
    """The shape under which NumPy's broadcasting does what `axis` asks for."""
    spare_axes = abs(other.dim() - operand.dim())
    if not -1 <= axis <= spare_axes:
        raise ValueError(f"`axis` must be from -1 to {spare_axes}, the difference of the operands' ranks, got {axis}")
    trailing_ones = spare_axes - axis if axis >= 0 and operand.dim() < other.dim() else 0
    return (*operand.shape, *[1] * trailing_ones)


def _aligned(operand: Tensor, other: Tensor, axis: int) -> Tensor:
    return operand if axis == -1 else operand.reshape(_aligned_shape(operand, other, axis))


def _reduced(gradient: Tensor, operand: Tensor, other: Tensor, axis: int) -> Tensor:
    """From the result's shape and dtype to the operand's."""
    gradient = unbroadcast(gradient, _aligned_shape(operand, other, axis)).reshape(operand.shape)
    return (gradient if operand.is_complex() else gradient.real).to(operand.dtype)

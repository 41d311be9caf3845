"""Backward rules written in torch ops, for `ops.f.set_grad`. Each can be differentiated again, and compiled."""

from fusedops.composite._binary import add_grad, divide_grad, multiply_grad, subtract_grad, unbroadcast
from fusedops.composite._indexing import expand_grad, gather_grad, slice_grad, sum_grad
from fusedops.composite._unary import exp_grad, sqrt_grad, tanh_grad

__all__ = [
    "add_grad",
    "divide_grad",
    "exp_grad",
    "expand_grad",
    "gather_grad",
    "multiply_grad",
    "slice_grad",
    "sqrt_grad",
    "subtract_grad",
    "sum_grad",
    "tanh_grad",
    "unbroadcast",
]

"""The error for a derivative that was never declared.

torch.compile traces the backward while it compiles the forward, whether or not it will run. So there, the error is
an op in the backward graph.
"""

import torch
from torch import Tensor

from fusedops._torch import is_tracing_backward

_library = torch.library.Library("_fusedops", "FRAGMENT")
_library.define("missing_derivative(Tensor gradient, str message, bool unless_zero) -> Tensor")


def _raise(gradient: Tensor, message: str, unless_zero: bool) -> Tensor:
    if not unless_zero or gradient.any():
        raise RuntimeError(message)
    return gradient.new_zeros(())


_library.impl("missing_derivative", _raise, "CompositeExplicitAutograd")
torch.library.register_fake("_fusedops::missing_derivative", lambda gradient, *_: gradient.new_empty(()), lib=_library)


def missing_derivative(gradient: Tensor, message: str, *, unless_zero: bool) -> Tensor:
    """Raise, or return a zero that raises when computed. Compiled code passes zeros for an output that is unused."""
    if not is_tracing_backward() or torch.is_grad_enabled():
        raise RuntimeError(message)
    zero: Tensor = torch.ops._fusedops.missing_derivative(gradient, message, unless_zero)
    return zero

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusedops.runtime.torch_private import is_transform_wrapper, transforms_active


def vjp(
    function: Callable[..., Sequence[Tensor | None]], primals: Sequence[Tensor], cotangents: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    """The partial derivatives of sum(function(*primals) * cotangents), themselves differentiable if grad mode is on."""
    if not primals:
        return ()

    def projected(*tensors: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        pairs = [(y, v) for y, v in zip(function(*tensors), cotangents, strict=True) if y is not None and v is not None]
        return [y for y, _ in pairs], [v.to(y.dtype) for y, v in pairs]

    # torch.func.vjp refuses saved-tensor hooks, and torch.autograd.grad does not see through torch.func's wrappers.
    if transforms_active() or any(map(is_transform_wrapper, primals)):
        used: list[Tensor] = []

        def outputs_only(*tensors: Tensor) -> list[Tensor]:
            outputs, used[:] = projected(*tensors)
            return outputs or [tensors[0].new_zeros(())]

        _, pull_back, *_ = torch.func.vjp(outputs_only, *primals)
        gradients: Sequence[Tensor | None] = pull_back(used) if used else [None] * len(primals)
        return gradients

    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view has no history of its own to share with another primal, which makes the derivatives partial.
        leaves = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in primals]
        pairs = [(y, v) for y, v in zip(*projected(*leaves), strict=True) if y.requires_grad]
        if not pairs:
            return [None] * len(primals)
        outputs, weights = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, leaves, weights, create_graph=create_graph, allow_unused=True)

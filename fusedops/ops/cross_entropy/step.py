"""A reduced linear cross-entropy whose gradients are formed in the forward pass, while each chunk's logits exist.

The backward pass only scales them. This takes an autograd Function of its own, since no declaration lets a backward
hand out the memory that its forward kept, and a second gradient of a vocabulary's weight would double the peak.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops import _torch
from fusedops.ops.cross_entropy.library import ops
from fusedops.runtime.calling.differentiate import vjp


def applies(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, reduction: str) -> bool:
    """Elsewhere the plain op runs, whose backward forms the logits again."""
    needs_grad = input.requires_grad or linear_weight.requires_grad
    if not (torch.is_grad_enabled() and (needs_grad or (linear_bias is not None and linear_bias.requires_grad))):
        return False
    # In float16 they would underflow before a loss scale reached them.
    if reduction == "none" or input.dtype == torch.float16:
        return False
    # An exported or traced program would lose the Function.
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return False
    return not (_torch.transforms_active() or _torch.forward_mode_active())


def loss(input: Tensor, linear_weight: Tensor, target: Tensor, linear_bias: Tensor | None, *rest: Any) -> Tensor:
    """Takes the arguments of the op `linear_cross_entropy`."""
    wanted = input.requires_grad, linear_weight.requires_grad, linear_bias is not None and linear_bias.requires_grad
    result: Tensor = _LinearCrossEntropy.apply(input, linear_weight, linear_bias, target, rest[0], rest[1:], wanted)
    return result


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        linear_weight: Tensor,
        linear_bias: Tensor | None,
        target: Tensor,
        weight: Tensor | None,
        options: tuple[Any, ...],
        wanted: tuple[bool, ...],
    ) -> Any:
        loss, *gradients = ops.linear_cross_entropy_step(
            input, linear_weight, target, linear_bias, weight, *options, *wanted
        )
        ctx.save_for_backward(input, linear_weight, linear_bias, target, weight, *gradients)
        ctx.options = options
        ctx.sole_owner = not torch.compiler.is_compiling() and not _torch.saved_tensors_are_hooked()
        return loss

    @staticmethod
    @_torch.never_compiled_alone
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Any, ...]:
        input, linear_weight, linear_bias, target, weight, *gradients = ctx.saved_tensors
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # they are to be differentiated again

            def plain(primals: list[Any]) -> list[Any]:
                return [ops.linear_cross_entropy(*primals[:2], target, primals[2], weight, *ctx.options)]

            gradients = vjp(plain, [input, linear_weight, linear_bias], ctx.needs_input_grad[:3], [grad_loss])
        elif not (ctx.sole_owner and _is_last_use(grad_loss)):
            gradients = _scaled(gradients, grad_loss, target == ctx.options[1], torch.mul)
        elif not _is_seen_to_be_one(grad_loss):
            gradients = _scaled(gradients, grad_loss, target == ctx.options[1], Tensor.mul_)
        return (*gradients, None, None, None, None)


def _scaled(
    gradients: list[Any], grad_loss: Tensor, ignored: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]
) -> list[Any]:
    """The zeros of ignored rows stay zeros even if `grad_loss` is not finite, as it is in `loss / 0` with no labels."""
    grad_input, *sums = gradients
    if grad_input is not None:
        grad_input = multiply(grad_input, grad_loss).masked_fill_(ignored.unsqueeze(-1), 0)
    factor = grad_loss.masked_fill(ignored.all(), 0)
    return [grad_input, *(None if gradient is None else multiply(gradient, factor) for gradient in sums)]


def _is_last_use(grad_loss: Tensor) -> bool:
    """Whether autograd frees what was saved after this, and wants one result from it and not a batch."""
    if torch.compiler.is_compiling() or _torch.graph_is_retained():
        return False
    return not (_torch.transforms_active() or _torch.is_legacy_batched(grad_loss))


def _is_seen_to_be_one(grad_loss: Tensor) -> bool:
    """As in `loss.backward()`. A GPU would have to be waited for, and a tracer has no value."""
    readable = type(grad_loss) is Tensor and grad_loss.is_cpu and not _torch.has_dispatch_modes()
    return readable and grad_loss.item() == 1

"""A linear layer and its cross-entropy loss, as `torch.nn.functional` has it from torch 2.13 on."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedops.ops._plain_tensors import is_plain
from fusedops.ops.cross_entropy import step
from fusedops.ops.cross_entropy.library import as_index, computed_in, has_kernel, is_autocast, ops
from fusedops.policy.limits import is_small_head


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, without all the logits in memory at once.

    It matches torch 2.13's function, and works on torch 2.11 too. Under autocast the products run in the lower
    precision, and the loss is float32.

    The rows are taken in five chunks, or in more if a chunk would exceed both 2048 rows and 64 MiB. A chunk has at
    least 128 rows and 1 MiB. Peak memory is the gradients and one chunk of logits. In bfloat16 and float16 there are at
    most eight chunks, and the parameters' gradients are rounded once for each. Second derivatives form all the logits.

    | Call | Matrix products | The gradients are formed |
    |---|--:|---|
    | A mean or a sum, eager or compiled | 3 | In the forward pass |
    | `reduction="none"`, float16, `torch.func`, an exported or traced program | 4 | In the backward pass |
    | Under `no_grad` | 1 | Never |

    So evaluate under `no_grad`, or the loss takes as long as a training step. A frozen weight saves one product.
    Gradients from the forward pass are scaled in place, unless the graph is retained or saved-tensor hooks are set.
    float16's must wait for the loss scale.

    These calls fall back to torch's `linear` and `cross_entropy`, which form all the logits:

    - on the CPU, a call too small to gain
    - class probabilities as targets, or uint8 indices
    - a `linear_weight` of three or more dimensions, or a `label_smoothing` that is not a Python number
    - a nested or sparse tensor, or a subclass such as DTensor or a quantised weight
    - invalid targets, class weights or options, so that the error is torch's

    Args:
        input: `[N, D]` or `[D]`.
        linear_weight, linear_bias: `[C, D]`, with any strides, and `[C]`.
        target: `[N]` or `[]`, int64 class indices.
        weight, reduction, label_smoothing: as for `cross_entropy`.
        ignore_index: by default -100. A row with this target has a gradient of zeros, even if the loss's own gradient
            is not finite. On the CPU it is left out of the products, and costs nothing.
        options: torch's choice of chunks. It has no effect.
    """
    _check_shapes(input, linear_weight, target, linear_bias, ignore_index)
    ignore_index = -100 if ignore_index is None else ignore_index
    if linear_weight.dim() == 2 and is_small_head(input, linear_weight):
        logits = F.linear(input, linear_weight, linear_bias)
        return F.cross_entropy(logits, target, weight, None, ignore_index, None, reduction, label_smoothing)
    if not (
        has_kernel(input, target, weight, reduction, label_smoothing)
        and is_plain(linear_weight)
        and linear_weight.dim() == 2
        and (linear_bias is None or is_plain(linear_bias))
        and target.shape == input.shape[:-1]
    ):
        flat_bias = None if linear_bias is None else linear_bias.flatten()
        logits = F.linear(input, linear_weight.flatten(0, -2), flat_bias).unflatten(-1, linear_weight.shape[:-1])
        return F.cross_entropy(
            logits, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )
    loss = wide_loss(
        input if input.dim() == 2 else input.unsqueeze(0),
        linear_weight,
        target if input.dim() == 2 else target.unsqueeze(0),
        linear_bias,
        weight,
        reduction,
        ignore_index,
        label_smoothing,
    )
    loss = loss if input.dim() == 2 else loss.view(())
    return loss if loss.dtype == input.dtype or is_autocast(input) else loss.to(input.dtype)


def wide_loss(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss of an [N, D] input, left in float32 beside a half type."""
    if is_autocast(input):
        dtype = torch.get_autocast_dtype(input.device.type)
        input, linear_weight = _lowered(input, dtype), _lowered(linear_weight, dtype)
        linear_bias = None if linear_bias is None else _lowered(linear_bias, dtype)
    weight = None if weight is None else weight.to(computed_in(input.dtype))
    ignore_index = as_index(ignore_index)
    run = step.loss if step.applies(input, linear_weight, linear_bias, reduction) else ops.linear_cross_entropy
    loss: Tensor = run(input, linear_weight, target, linear_bias, weight, reduction, ignore_index, label_smoothing)
    return loss


def _lowered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def _check_shapes(
    input: Tensor, linear_weight: Tensor, target: Tensor, linear_bias: Tensor | None, ignore_index: int | None
) -> None:
    """The errors have torch's types, and its words."""
    for name, value in (("input", input), ("linear_weight", linear_weight), ("target", target)):
        if not isinstance(value, Tensor):
            raise TypeError(f"linear_cross_entropy: `{name}` must be a tensor, got {type(value).__name__}")
    if linear_bias is not None and not isinstance(linear_bias, Tensor):
        kind = type(linear_bias).__name__
        raise TypeError(f"linear_cross_entropy: `linear_bias` must be a tensor or None, got {kind}")
    outputs = tuple(linear_weight.shape[:-1])
    if input.dim() not in (1, 2):
        fault = f"expected input with dimensionality 1 or 2, got {input.dim()}"
    elif not outputs:
        fault = f"expected linear_weight with dimensionality at least 2, got {linear_weight.dim()}"
    elif input.shape[-1] != linear_weight.shape[-1]:
        fault = (
            "expected equal input and linear_weight last dimensions (in_features), "
            f"got {input.shape[-1]} and {linear_weight.shape[-1]}, respectively"
        )
    elif linear_bias is not None and linear_bias.shape != outputs:
        fault = f"expected linear_bias shape {outputs}, got {tuple(linear_bias.shape)}"
    elif input.dim() == 1 and len(outputs) > 1:
        fault = (
            f"K-dimensional loss defined by linear_weight shape {tuple(linear_weight.shape)} requires batched input, "
            f"(N, {len(input)}), got unbatched input with shape {tuple(input.shape)}"
        )
    elif ignore_index is not None and target.shape == (*input.shape[:-1], *outputs):
        fault = "ignore_index cannot be specified when target contains probabilities"
    else:
        return
    raise RuntimeError(f"linear_cross_entropy: {fault}")

"""A transformer's feed-forward block as one operator."""

import inspect
import numbers
from typing import Any

import torch
from torch import Tensor

from fusedops.ops import _masks
from fusedops.ops._builtin import builtin
from fusedops.ops._dropout import checked_rate, draw_seeds, product_size
from fusedops.ops._inference_tensors import savable
from fusedops.ops.feedforward import formula, sharded

_UPSCALE, _DOWNSCALE = "upscale_in_train", "downscale_in_infer"


def _infer(x: Tensor, linear1_weight: Tensor, ln2: bool, **rest: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """`sum` is kept only for a layer norm that follows it."""
    product = linear1_weight.new_empty(*x.shape[:-1], linear1_weight.shape[1])
    return x.new_empty(x.shape), product, x.new_empty(x.shape) if ln2 else None


_ops = builtin("feedforward")
_ops.feedforward.set_infer(_infer)
_ops.feedforward.set_formula(formula.feedforward)
_ops.dropout_add_norm.set_formula(formula.dropout_add_norm)
_ARGUMENT_NAMES = list(inspect.signature(_ops.feedforward).parameters)


def _rate_and_scale(name: str, rate: float, training: bool, mode: str) -> tuple[float, float]:
    """How often an element is dropped at random, and what the others are multiplied by."""
    rate = checked_rate("fused_feedforward", name, rate)
    if not training:
        return 0.0, 1.0 if mode == _UPSCALE else 1 - rate
    if rate == 1:
        return 0.0, 0.0
    return rate, 1 / (1 - rate) if mode == _UPSCALE else 1.0


def _autocast_dtypes(x: Tensor, ln1: bool, ln2: bool, add_residual: bool) -> tuple[torch.dtype, torch.dtype]:
    """The dtype that the op takes x in, and the one that unfused code would return."""
    lower = torch.get_autocast_dtype(x.device.type)
    stream = torch.promote_types(x.dtype, lower)
    taken = stream if ln1 or add_residual else lower
    if ln2 and not x.is_cpu:
        return taken, torch.float32  # only the CPU's autocast lets a layer norm run in a half type
    return taken, stream if add_residual else lower


def _widened(norm_parameter: Tensor | None) -> Tensor | None:
    """A float16 model may run under bfloat16 autocast, and the op takes no norm in the other half type."""
    is_half = isinstance(norm_parameter, Tensor) and norm_parameter.dtype in (torch.float16, torch.bfloat16)
    return norm_parameter.float() if is_half else norm_parameter  # type: ignore[union-attr]


def fused_feedforward(
    x: Tensor,
    linear1_weight: Tensor,
    linear2_weight: Tensor,
    linear1_bias: Tensor | None = None,
    linear2_bias: Tensor | None = None,
    ln1_scale: Tensor | None = None,
    ln1_bias: Tensor | None = None,
    ln2_scale: Tensor | None = None,
    ln2_bias: Tensor | None = None,
    dropout1_rate: float = 0.5,
    dropout2_rate: float = 0.5,
    activation: str = "relu",
    ln1_epsilon: float = 1e-5,
    ln2_epsilon: float = 1e-5,
    pre_layer_norm: bool = False,
    training: bool = True,
    mode: str = "upscale_in_train",
    ring_id: int = -1,
    add_residual: bool = True,
    name: str | None = None,
    *,
    layer_norm: bool = True,
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """A transformer's feed-forward block as one operator, with the arguments and defaults of Paddle's function.

        a   = LN(x; ln1_scale, ln1_bias, ln1_epsilon) if pre_layer_norm else x
        h   = dropout(activation(a @ linear1_weight + linear1_bias), dropout1_rate)
        y   = dropout(h @ linear2_weight + linear2_bias, dropout2_rate)
        z   = x + y if add_residual else y
        out = z if pre_layer_norm else LN(z; ln2_scale, ln2_bias, ln2_epsilon)

    The dtype is float64, float32, bfloat16 or float16. Under autocast the products run in the lower precision, and a
    float32 `x` gives a float32 result.

    The backward pass keeps the first product `[..., F]`, a post-norm's input `[..., D]`, and the dropout masks as bits
    or seeds. It recomputes the activation and the norm's statistics.

    Args:
        x: `[..., D]`. The result has the same shape.
        linear1_weight, linear2_weight: `[D, F]` and `[F, D]`. Pass an `nn.Linear`'s as `weight.t()`, which is not
            copied.
        linear1_bias, linear2_bias: `[F]` and `[D]`.
        ln1_scale, ln1_bias, ln2_scale, ln2_bias: `[D]`. The norm also runs without them, and those of the norm that
            does not run are ignored. They may be float32 when `x` is bfloat16 or float16.
        dropout1_rate, dropout2_rate: from 0 to 1. **The default drops half**, as in Paddle.
        activation: "relu", "gelu" (the erf form), "gelu_tanh" or "silu".
        ln1_epsilon, ln2_epsilon: added to the variance.
        pre_layer_norm: whether the norm comes before the block or after it.
        training: whether anything is dropped.
        mode: "upscale_in_train" divides by `1 - rate` in training. "downscale_in_infer" multiplies by it in evaluation.
        ring_id: must be -1. `process_group` replaces it.
        add_residual: whether `x` is added to the result.
        name: has no effect.
        layer_norm: False runs neither norm.
        process_group: the ranks among which F is sharded. Every rank passes the same `x`, and gets the same result.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"fused_feedforward: `x` must be a tensor, got {type(x).__name__}")
    if not isinstance(ring_id, (int, numbers.Integral)) or ring_id != -1:
        raise ValueError(
            f"fused_feedforward: `ring_id` must be -1, got {ring_id!r}; to shard over ranks, pass a `process_group`"
        )
    if mode not in (_UPSCALE, _DOWNSCALE):
        raise ValueError(f"fused_feedforward: `mode` must be {_UPSCALE!r} or {_DOWNSCALE!r}, got {mode!r}")
    if not isinstance(activation, str) or activation not in formula.ACTIVATIONS:
        raise ValueError(
            f"fused_feedforward: `activation` must be one of {list(formula.ACTIVATIONS)}, got {activation!r}"
        )
    dropout1_rate, dropout1_scale = _rate_and_scale("dropout1_rate", dropout1_rate, training, mode)
    dropout2_rate, dropout2_scale = _rate_and_scale("dropout2_rate", dropout2_rate, training, mode)
    ln1, ln2 = bool(layer_norm and pre_layer_norm), bool(layer_norm and not pre_layer_norm)

    result_dtype = None
    device_type = "cpu" if x.is_cpu else x.device.type
    if (
        device_type != "meta"
        and torch.is_autocast_enabled(device_type)
        and x.is_floating_point()
        and x.dtype != torch.float64
    ):
        input_dtype, result_dtype = _autocast_dtypes(x, ln1, ln2, add_residual)
        x = x.to(input_dtype)
        ln1_scale, ln1_bias, ln2_scale, ln2_bias = map(_widened, (ln1_scale, ln1_bias, ln2_scale, ln2_bias))
    elif isinstance(linear1_weight, Tensor) and linear1_weight.dtype != x.dtype:
        raise TypeError(f"fused_feedforward: `linear1_weight` must be {x.dtype} like `x`, got {linear1_weight.dtype}")

    norms = ((ln1_scale, ln1_bias) if ln1 else (None, None)) + ((ln2_scale, ln2_bias) if ln2 else (None, None))
    tensors = savable((x, linear1_weight, linear2_weight, linear1_bias, linear2_bias, *norms))
    if dropout1_rate == 0 and dropout2_rate == 0:
        seed = None
    elif process_group is None:
        seed = _masks.draw(x, (product_size(x, linear1_weight), dropout1_rate), (x.numel(), dropout2_rate))
    else:
        seed = draw_seeds(2, x.device)
    dropouts = dropout1_rate, dropout1_scale, dropout2_rate, dropout2_scale
    options = activation, *dropouts, ln1, ln2, ln1_epsilon, ln2_epsilon, bool(add_residual)
    # By position, since binding twenty names would take a twentieth of a small call.
    arguments: tuple[Any, ...] = (*tensors, seed, *options)
    out: Tensor
    if process_group is None:
        out = _ops.feedforward(*arguments)
    else:
        out = sharded.feedforward(_ops, process_group, **dict(zip(_ARGUMENT_NAMES, arguments, strict=True)))
    return out if result_dtype is None else out.to(result_dtype)

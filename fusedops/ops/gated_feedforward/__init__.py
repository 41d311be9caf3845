"""The gated feed-forward of Llama and its kin as one operator: SwiGLU, GeGLU and ReGLU."""

import torch
import torch.distributed as dist
from torch import Tensor

from fusedops.ops import _masks
from fusedops.ops._builtin import builtin
from fusedops.ops._dropout import checked_rate, draw_seeds, product_size
from fusedops.ops._inference_tensors import savable
from fusedops.ops._sharding import Share, Sum, check_group
from fusedops.ops.feedforward.formula import ACTIVATIONS
from fusedops.ops.gated_feedforward import formula

_NAME = "fused_gated_feedforward"

_ops = builtin("gated_feedforward")
_ops.gated_feedforward.set_formula(formula.gated_feedforward)


def fused_gated_feedforward(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str = "silu",
    dropout_rate: float = 0.0,
    training: bool = True,
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> Tensor:
    """The feed-forward of Llama, Gemma and T5 1.1 as one operator: SwiGLU, GeGLU or ReGLU.

        hidden = activation(x @ gate_weight + gate_bias) * (x @ up_weight + up_bias)
        out    = dropout(hidden, dropout_rate) @ down_weight + down_bias

    The dtype is float64, float32, bfloat16 or float16. Under autocast the products run in the lower precision.

    The backward pass keeps the first two products, `[..., F]` each, where eager torch keeps four such tensors. It
    recomputes the activation, and keeps the dropout mask as bits or as a seed.

    Args:
        x: `[..., D]`. The result is `[..., E]`.
        gate_weight, up_weight, down_weight: `[D, F]`, `[D, F]` and `[F, E]`. Pass an `nn.Linear`'s as `weight.t()`.
            Neither that nor one half of it is copied.
        gate_bias, up_bias, down_bias: `[F]`, `[F]` and `[E]`.
        activation: "silu", "gelu" (the erf form), "gelu_tanh" or "relu".
        dropout_rate: from 0 to 1.
        training: whether anything is dropped.
        process_group: the ranks among which F is sharded. Every rank passes the same `x`, and gets the same result.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"{_NAME}: `x` must be a tensor, got {type(x).__name__}")
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(f"{_NAME}: `activation` must be one of {list(ACTIVATIONS)}, got {activation!r}")
    rate = checked_rate(_NAME, "dropout_rate", dropout_rate)
    rate = rate if training else 0.0
    x, *parameters, down_bias = savable((x, gate_weight, up_weight, down_weight, gate_bias, up_bias, down_bias))
    out: Tensor
    if process_group is None:
        seed = _masks.draw(x, (product_size(x, gate_weight), rate)) if rate > 0 else None
        out = _ops.gated_feedforward(x, *parameters, down_bias, seed, activation, rate)
        return out
    check_group(_NAME, process_group)
    seed = draw_seeds(1, x.device)[0] + dist.get_rank(process_group) if rate > 0 else None
    if seed is not None and not _masks.takes_seeds(x):
        seed = _masks.from_seed(seed, product_size(x, gate_weight), rate)
    partial = _ops.gated_feedforward(Share.apply(x, process_group), *parameters, None, seed, activation, rate)
    out = Sum.apply(partial, process_group)
    if down_bias is None:
        return out
    if down_bias.shape != out.shape[-1:]:
        raise ValueError(f"{_NAME}: `down_bias` must have shape [{out.shape[-1]}], got {list(down_bias.shape)}")
    return out + down_bias.to(out.dtype)

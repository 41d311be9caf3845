"""The feed-forward library's two ops in ordinary torch ops, under the same names and with the same arguments."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from fusedops.ops._dropout import dropout, split_seed

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def _layer_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    if all(parameter is None or parameter.dtype == x.dtype for parameter in (scale, bias)):
        return F.layer_norm(x, x.shape[-1:], scale, bias, epsilon)
    scale, bias = (None if parameter is None else parameter.float() for parameter in (scale, bias))
    return F.layer_norm(x.float(), x.shape[-1:], scale, bias, epsilon).to(x.dtype)


def dropout_add_norm(
    x: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    ln_scale: Tensor | None = None,
    ln_bias: Tensor | None = None,
    seed: Tensor | None = None,
    dropout_rate: float = 0.0,
    dropout_scale: float = 1.0,
    ln: bool = False,
    ln_epsilon: float = 1e-5,
) -> Tensor:
    out = dropout(x if bias is None else x + bias.to(x.dtype), dropout_rate, dropout_scale, seed)
    if residual is not None:
        out = residual + out
    return _layer_norm(out, ln_scale, ln_bias, ln_epsilon) if ln else out


def feedforward(
    x: Tensor,
    linear1_weight: Tensor,
    linear2_weight: Tensor,
    linear1_bias: Tensor | None = None,
    linear2_bias: Tensor | None = None,
    ln1_scale: Tensor | None = None,
    ln1_bias: Tensor | None = None,
    ln2_scale: Tensor | None = None,
    ln2_bias: Tensor | None = None,
    seed: Tensor | None = None,
    activation: str = "relu",
    dropout1_rate: float = 0.0,
    dropout1_scale: float = 1.0,
    dropout2_rate: float = 0.0,
    dropout2_scale: float = 1.0,
    ln1: bool = False,
    ln2: bool = False,
    ln1_epsilon: float = 1e-5,
    ln2_epsilon: float = 1e-5,
    add_residual: bool = True,
) -> Tensor:
    a = _layer_norm(x, ln1_scale, ln1_bias, ln1_epsilon) if ln1 else x
    hidden = ACTIVATIONS[activation](F.linear(a.to(linear1_weight.dtype), linear1_weight.t(), linear1_bias))
    seed1, seed2 = split_seed(seed, hidden.numel() if dropout1_rate > 0 else 0)
    y = F.linear(dropout(hidden, dropout1_rate, dropout1_scale, seed1), linear2_weight.t(), linear2_bias).to(x.dtype)
    y = dropout(y, dropout2_rate, dropout2_scale, seed2)
    z = x + y if add_residual else y
    return _layer_norm(z, ln2_scale, ln2_bias, ln2_epsilon) if ln2 else z

"""The gated feed-forward in ordinary torch ops."""

import torch.nn.functional as F
from torch import Tensor

from fusedops.ops._dropout import dropout, upscale
from fusedops.ops.feedforward.formula import ACTIVATIONS


def gated_feedforward(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    seed: Tensor | None = None,
    activation: str = "silu",
    dropout_rate: float = 0.0,
) -> Tensor:
    hidden = ACTIVATIONS[activation](F.linear(x, gate_weight.t(), gate_bias)) * F.linear(x, up_weight.t(), up_bias)
    return F.linear(dropout(hidden, dropout_rate, upscale(dropout_rate), seed), down_weight.t(), down_bias)

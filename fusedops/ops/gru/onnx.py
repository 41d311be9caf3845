"""The two GRU operators as ONNX's own `GRU` node, so that an exported model takes any length.

The node wants padded time-major input, blocks in the order update, reset, candidate, and `u * h + (1 - u) * c`.
"""

from typing import Any

import torch
from torch import Tensor

from fusedops.ops._recurrent import Direction, onnx

_ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu", "identity": "Affine"}


def gru(
    input: Tensor,
    lengths: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    h0: Tensor | None,
    activation: str,
    gate_activation: str,
    is_reverse: bool,
    origin_mode: bool,
) -> Tensor:
    width = int(weight.shape[0])
    if not origin_mode and gate_activation != "sigmoid":
        raise ValueError(
            f"gru: ONNX can express origin_mode=False only with gate_activation='sigmoid', got {gate_activation!r}"
        )
    # 1 - sigmoid(x) = sigmoid(-x), so negating the update block turns the blend round.
    signs = torch.cat([weight.new_full([width], 1 if origin_mode else -1), weight.new_ones(2 * width)])
    gate_weight, candidate_weight = weight.flatten().split(2 * width * width)
    recurrent = torch.cat([gate_weight.view(width, -1), candidate_weight.view(width, -1)], dim=1) * signs

    attributes: dict[str, Any] = {
        "direction": "reverse" if is_reverse else "forward",
        "activations": [_ACTIVATIONS[gate_activation], _ACTIVATIONS[activation]],
    }
    if identities := [gate_activation, activation].count("identity"):
        attributes |= {"activation_alpha": [1.0] * identities, "activation_beta": [0.0] * identities}
    lengths = lengths.to(input.device)
    longest: Any = lengths.max() if torch.jit.is_tracing() else lengths.max().item()
    present = torch.arange(longest, device=input.device) < lengths[:, None]  # [N, steps]
    padded = onnx.padded(input if bias is None else input + bias, present).transpose(0, 1)
    inputs = [padded, signs.diag()[None], recurrent.T[None], None, lengths.int(), None if h0 is None else h0[None]]
    out, _ = onnx.emit(onnx.Node("GRU", attributes), inputs)
    return out[:, 0].transpose(0, 1)[present]


def gru_layer(
    input: Tensor, hx: Tensor, directions: list[Direction], batch_sizes: Tensor | None, reset_after: bool
) -> tuple[Tensor, ...]:
    node = onnx.Node("GRU", {"linear_before_reset": int(reset_after)})
    return onnx.layer(node, (1, 0, 2), input, [hx], directions, batch_sizes)

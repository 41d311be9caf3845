"""The two GRU operators as ONNX's own `GRU` node, so that an exported model takes any length.

The node wants padded time-major input, blocks in the order update, reset, candidate, and `u * h + (1 - u) * c`.
"""

from typing import Any

import torch
from torch import Tensor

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
    padded = _padded(input if bias is None else input + bias, present).transpose(0, 1)
    out, _ = _node([padded, signs.diag()[None], recurrent.T[None], None, lengths.int(), _stacked([h0])], attributes)
    return out[:, 0].transpose(0, 1)[present]


def gru_layer(
    input: Tensor, hx: Tensor, weights: list[Tensor | None], batch_sizes: Tensor | None, reset_after: bool
) -> tuple[Tensor, Tensor]:
    w_ih, w_hh, b_ih, b_hh = (_stacked([_update_first(w) for w in weights[kind::4]]) for kind in range(4))
    bias = None if b_ih is None or b_hh is None else torch.cat([b_ih, b_hh], dim=1)
    attributes = {
        "direction": "forward" if weights[4] is None else "bidirectional",
        "linear_before_reset": int(reset_after),
    }
    if batch_sizes is None:
        out, h_n = _node([input, w_ih, w_hh, bias, None, hx], attributes)
        return out.transpose(1, 2).flatten(2), h_n
    if torch.jit.is_tracing() and was_packed_in_trace(batch_sizes):
        attributes["hidden_size"] = int(hx.shape[2])
        return _TracedPackedNode.apply(attributes, input, w_ih, w_hh, bias, batch_sizes, hx)
    present = torch.arange(hx.shape[1], device=input.device) < batch_sizes.to(input.device)[:, None]  # [steps, N]
    out, h_n = _node([_padded(input, present), w_ih, w_hh, bias, present.sum(0).int(), hx], attributes)
    return out.transpose(1, 2).flatten(2)[present], h_n


def was_packed_in_trace(batch_sizes: Tensor) -> bool:
    """Whether the model that the TorchScript exporter is tracing packed these sequences itself."""
    return torch._C._get_value_trace(batch_sizes).node().kind() == "aten::_pack_padded_sequence"  # type: ignore[attr-defined]


def _update_first(blocks: Tensor | None) -> Tensor | None:
    if blocks is None:
        return None
    width = int(blocks.shape[0]) // 3
    return torch.cat([blocks[width : 2 * width], blocks[:width], blocks[2 * width :]])


def _stacked(directions: list[Tensor | None]) -> Tensor | None:
    given = [tensor for tensor in directions if tensor is not None]
    return torch.stack(given) if given else None


def _padded(rows: Tensor, present: Tensor) -> Tensor:
    """Lay `rows` out over the true entries of `present`. The padding repeats a row, and the node never reads it."""
    index = present.flatten().long().cumsum(0).view_as(present) - 1
    return rows[index.clamp(min=0)]


def _node(inputs: list[Any], attributes: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Emit the node for X, W, R, B, sequence_lens and initial_h. Returns Y [steps, Z, N, D] and Y_h [Z, N, D]."""
    x, _, recurrent = inputs[:3]
    attributes = {**attributes, "hidden_size": int(recurrent.shape[2])}
    if torch.jit.is_tracing():
        return _TracedNode.apply(attributes, *inputs)
    out, h_n = torch.onnx.ops.symbolic_multi_out(
        "GRU", inputs, attributes, dtypes=[x.dtype, x.dtype], shapes=_output_shapes(x, recurrent)
    )
    return out, h_n


def _output_shapes(x: Tensor, recurrent: Tensor) -> list[list[int]]:
    last = [recurrent.shape[0], x.shape[1], recurrent.shape[2]]
    return [[x.shape[0], *last], last]


class _TracedNode(torch.autograd.Function):
    """The same node for the TorchScript exporter, which would otherwise unroll the example's length."""

    @staticmethod
    def forward(ctx: Any, attributes: dict[str, Any], x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.new_zeros(shape) for shape in _output_shapes(x, others[1]))

    @staticmethod
    def symbolic(graph: Any, attributes: dict[str, Any], *inputs: Any) -> Any:
        def typed(name: str, value: Any) -> str:
            element = value[0] if isinstance(value, list) else value
            return f"{name}_{type(element).__name__[0]}"  # the exporter reads _i, _f and _s

        values = [torch.onnx.symbolic_opset9.unused(graph) if value is None else value for value in inputs]
        return graph.op("GRU", *values, outputs=2, **{typed(name, value): value for name, value in attributes.items()})


class _TracedPackedNode(torch.autograd.Function):
    """The TorchScript exporter cannot pack. It cancels a packing against the padding that follows, provided that only
    recurrent nodes lie between, each given the packed rows and `batch_sizes`, and reshaped in just this way.
    """

    @staticmethod
    def forward(ctx: Any, attributes: dict[str, Any], rows: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        hx = others[-1]
        return rows.new_zeros(rows.shape[0], hx.shape[0] * hx.shape[2]), torch.zeros_like(hx)

    @staticmethod
    def symbolic(graph: Any, attributes: dict[str, Any], *inputs: Any) -> Any:
        out, h_n = _TracedNode.symbolic(graph, attributes, *inputs)
        if attributes["direction"] == "forward":
            return torch.onnx.symbolic_helper._squeeze_helper(graph, out, [1]), h_n
        sizes = graph.op("Constant", value_t=torch.tensor([0, 0, -1]))
        return graph.op("Reshape", graph.op("Transpose", out, perm_i=[0, 2, 1, 3]), sizes), h_n

"""A layer as one of ONNX's own recurrent nodes, so that an exported model takes any length.

The nodes want padded time-major input, and have orders of their own for the blocks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedops import _torch
from fusedops.ops._recurrent import Direction


class Node(NamedTuple):
    kind: str
    attributes: dict[str, Any]

    def with_attributes(self, **attributes: Any) -> "Node":
        return Node(self.kind, {**self.attributes, **attributes})


def layer(
    node: Node,
    order: Sequence[int],
    input: Tensor,
    states: Sequence[Tensor],
    directions: Sequence[Direction],
    batch_sizes: Tensor | None,
) -> tuple[Tensor, ...]:
    """`order` lists torch's blocks as the node wants them."""
    w_ih, w_hh, b_ih, b_hh = (_stacked([each[kind] for each in directions], order) for kind in range(4))
    bias = None if b_ih is None or b_hh is None else torch.cat([b_ih, b_hh], dim=1)
    node = node.with_attributes(direction="forward" if len(directions) == 1 else "bidirectional")
    if batch_sizes is None:
        out, *lasts = emit(node, [input, w_ih, w_hh, bias, None, *states])
        return out.transpose(1, 2).flatten(2), *lasts
    if torch.jit.is_tracing() and was_packed_in_trace(batch_sizes):
        node = node.with_attributes(hidden_size=int(states[0].shape[2]))
        return _TracedPackedNode.apply(node.kind, node.attributes, input, w_ih, w_hh, bias, batch_sizes, *states)
    present = presence(batch_sizes, states[0])
    out, *lasts = emit(node, [padded(input, present), w_ih, w_hh, bias, present.sum(0).int(), *states])
    return out.transpose(1, 2).flatten(2)[present], *lasts


def was_packed_in_trace(batch_sizes: Tensor) -> bool:
    """Whether the model that the TorchScript exporter is tracing packed these sequences itself."""
    return _torch.traced_origin(batch_sizes) == "aten::_pack_padded_sequence"


def presence(batch_sizes: Tensor, states: Tensor) -> Tensor:
    """[steps, N]: whether a step reaches a sequence."""
    return torch.arange(states.shape[1], device=states.device) < batch_sizes.to(states.device)[:, None]


def padded(rows: Tensor, present: Tensor) -> Tensor:
    """Lay `rows` out over the true entries of `present`. The padding repeats a row, and the node never reads it."""
    index = present.flatten().long().cumsum(0).view_as(present) - 1
    return rows[index.clamp(min=0)]


def emit(node: Node, inputs: list[Any]) -> Sequence[Tensor]:
    """From X, W, R, B, sequence_lens and the first states, gives Y [steps, Z, N, D] and the last states [Z, N, D]."""
    node = node.with_attributes(hidden_size=int(inputs[2].shape[2]))
    if torch.jit.is_tracing():
        return _TracedNode.apply(node.kind, node.attributes, *inputs)
    shapes = _output_shapes(inputs)
    dtypes = [inputs[0].dtype] * len(shapes)
    return torch.onnx.ops.symbolic_multi_out(node.kind, inputs, node.attributes, dtypes=dtypes, shapes=shapes)


def _stacked(directions: list[Any], order: Sequence[int]) -> Tensor | None:
    if directions[0] is None:
        return None
    width = int(directions[0].shape[0]) // len(order)
    return torch.stack([torch.cat([each[i * width : (i + 1) * width] for i in order]) for each in directions])


def _output_shapes(inputs: Sequence[Any]) -> list[list[int]]:
    x, _, recurrent, _, _, *states = inputs
    last = [recurrent.shape[0], x.shape[1], recurrent.shape[2]]
    return [[x.shape[0], *last], *[last] * len(states)]


class _TracedNode(torch.autograd.Function):
    """The same node for the TorchScript exporter, which would otherwise unroll the example's length."""

    @staticmethod
    def forward(ctx: Any, kind: str, attributes: dict[str, Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(inputs[0].new_zeros(shape) for shape in _output_shapes(inputs))

    @staticmethod
    def symbolic(graph: Any, kind: str, attributes: dict[str, Any], *inputs: Any) -> Any:
        def typed(name: str, value: Any) -> str:
            element = value[0] if isinstance(value, list) else value
            return f"{name}_{type(element).__name__[0]}"  # the exporter reads _i, _f and _s

        values = [torch.onnx.symbolic_opset9.unused(graph) if value is None else value for value in inputs]
        options = {typed(name, value): value for name, value in attributes.items()}
        return graph.op(kind, *values, outputs=1 + len(inputs[5:]), **options)


class _TracedPackedNode(torch.autograd.Function):
    """The TorchScript exporter cannot pack. It cancels a packing against the padding that follows, provided that only
    recurrent nodes lie between, each given the packed rows and `batch_sizes`, and reshaped in just this way.
    """

    @staticmethod
    def forward(ctx: Any, kind: str, attributes: dict[str, Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        rows, states = inputs[0], inputs[5:]
        return rows.new_zeros(rows.shape[0], states[0].shape[0] * states[0].shape[2]), *map(torch.zeros_like, states)

    @staticmethod
    def symbolic(graph: Any, kind: str, attributes: dict[str, Any], *inputs: Any) -> Any:
        out, *lasts = _TracedNode.symbolic(graph, kind, attributes, *inputs)
        if attributes["direction"] == "forward":
            return _torch.onnx_squeeze(graph, out, [1]), *lasts
        sizes = graph.op("Constant", value_t=torch.tensor([0, 0, -1]))
        return graph.op("Reshape", graph.op("Transpose", out, perm_i=[0, 2, 1, 3]), sizes), *lasts

"""The LSTM as ONNX's own `LSTM` node, whose blocks are in the order input, output, forget, candidate."""

import torch
from torch import Tensor

from fusedops.ops._recurrent import Direction, onnx

_NODE = onnx.Node("LSTM", {})
_ORDER = (0, 3, 1, 2)


def lstm_layer(
    input: Tensor, hx: Tensor, cx: Tensor, directions: list[Direction], batch_sizes: Tensor | None
) -> tuple[Tensor, ...]:
    """The node has no projection. So its state is m, where h = m @ weight_hr.T, and its weight is the product of the
    two. No m need give the first h, which instead comes in as more features of each sequence's first row.
    """
    projections = [each.weight_hr for each in directions if each.weight_hr is not None]
    if not projections:
        return onnx.layer(_NODE, _ORDER, input, [hx, cx], directions, batch_sizes)
    if batch_sizes is not None and torch.jit.is_tracing() and onnx.was_packed_in_trace(batch_sizes):
        raise ValueError("LSTM: with proj_size, ONNX export cannot take sequences that the model packs itself")
    folded = []
    for index, (each, weight_hr) in enumerate(zip(directions, projections, strict=True)):
        firsts = [each.weight_hh * float(other == index) for other in range(len(directions))]
        weight_ih = torch.cat([each.weight_ih, *firsts], dim=1)
        folded.append(Direction(weight_ih, each.weight_hh @ weight_hr, each.bias_ih, each.bias_hh))
    features = torch.cat([input, *_at_first_rows(hx, input, batch_sizes)[: len(directions)]], dim=-1)
    out, m_n, c_n = onnx.layer(_NODE, _ORDER, features, [torch.zeros_like(cx), cx], folded, batch_sizes)
    width = int(projections[0].shape[1])
    outs = [out[..., index * width : (index + 1) * width] @ each.T for index, each in enumerate(projections)]
    return torch.cat(outs, dim=-1), m_n @ torch.stack(projections).transpose(1, 2), c_n


def _at_first_rows(hx: Tensor, input: Tensor, batch_sizes: Tensor | None) -> list[Tensor]:
    """For either direction, rows like those of `input`: the first state where its walk starts, and zeros elsewhere."""
    present = torch.ones_like(input[..., 0]) > 0 if batch_sizes is None else onnx.presence(batch_sizes, hx)
    counts = present.long().cumsum(0)[..., None]
    rows = [torch.where(counts == 1, hx[0], 0), torch.where(counts == counts[-1], hx[-1], 0)]
    return rows if batch_sizes is None else [each[present] for each in rows]

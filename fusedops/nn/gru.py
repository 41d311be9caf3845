"""A drop-in for `torch.nn.GRU`."""

from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedops.ops.gru import gru_layer


class GRU(nn.RNNBase):
    """`torch.nn.GRU`, with the same arguments, parameters and results, on the fused kernels.

    `reset_after=False` applies the reset gate before the recurrent product, as Paddle and ONNX do by default:
    `n = tanh(x @ W_in.T + b_in + (r * h) @ W_hn.T + b_hn)`.
    """

    # It derives from RNNBase because torch.compile refuses every subclass of nn.GRU. With the default on the class, an
    # nn.GRU becomes one of these by a change of __class__ alone.
    reset_after: bool = True

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        reset_after: bool = True,
    ) -> None:
        if not isinstance(reset_after, bool):
            raise TypeError(f"GRU: reset_after must be a bool, got {type(reset_after).__name__}")
        super().__init__(
            "GRU", input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        )
        self.reset_after = reset_after

    @overload
    def forward(self, input: PackedSequence, hx: Tensor | None = None) -> tuple[PackedSequence, Tensor]: ...

    @overload
    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]: ...

    def forward(
        self, input: Tensor | PackedSequence, hx: Tensor | None = None
    ) -> tuple[Tensor | PackedSequence, Tensor]:
        if isinstance(input, PackedSequence):
            data, batch_sizes, sorted_indices, unsorted_indices = input
            first = self._first_states(data, hx, _count_sequences(input, hx))
            out, h_n = self._run_layers(data, self.permute_hidden(first, sorted_indices), batch_sizes)
            packed = PackedSequence(out, batch_sizes, sorted_indices, unsorted_indices)
            return packed, self.permute_hidden(h_n, unsorted_indices)
        if input.dim() == 2:
            out, h_n = self._run_layers(input.unsqueeze(1), self._first_states(input, hx).unsqueeze(1))
            return out.squeeze(1), h_n.squeeze(1)
        if input.dim() != 3:
            raise ValueError(f"GRU: input must have 2 or 3 dimensions, got {input.dim()}")
        steps = input.transpose(0, 1) if self.batch_first else input
        out, h_n = self._run_layers(steps, self._first_states(input, hx, steps.shape[1]))
        return out.transpose(0, 1) if self.batch_first else out, h_n

    def _first_states(self, input: Tensor, hx: Tensor | None, *batch: Any) -> Tensor:
        shape = (len(self._all_weights), *batch, self.hidden_size)
        if hx is None:
            return torch.zeros(shape, dtype=input.dtype, device=input.device)
        if hx.shape != shape:
            raise RuntimeError(f"GRU: hx must have shape {list(shape)}, got {list(hx.shape)}")
        return hx

    def _run_layers(self, x: Tensor, hx: Tensor, batch_sizes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if x.shape[-1] != self.input_size:
            raise RuntimeError(f"GRU: input.size(-1) must be input_size, {self.input_size}, got {x.shape[-1]}")
        if self.num_layers == 1:
            return gru_layer(x, hx, self._layer_weights(0), batch_sizes, self.reset_after)
        lasts = []
        for layer, first in enumerate(hx.chunk(self.num_layers)):
            if layer > 0 and self.training and self.dropout > 0:
                x = nn.functional.dropout(x, self.dropout)
            x, last = gru_layer(x, first, self._layer_weights(layer), batch_sizes, self.reset_after)
            lasts.append(last)
        return x, torch.cat(lasts)

    def _layer_weights(self, layer: int) -> list[Tensor | None]:
        # By name, not from RNNBase's cached list, which functional_call and parametrizations leave stale.
        directions = 2 if self.bidirectional else 1
        weights: list[Tensor | None] = [None] * 8
        for direction in range(directions):
            for kind, name in enumerate(self._all_weights[layer * directions + direction]):
                weights[4 * direction + kind] = getattr(self, name)
        return weights

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.reset_after else ", reset_after=False")


def _count_sequences(packed: PackedSequence, hx: Tensor | None) -> Any:
    """From a shape if there is one, since tracing cannot see values. The kernel checks that the two agree."""
    if packed.sorted_indices is not None:
        return packed.sorted_indices.shape[0]
    return hx.shape[1] if hx is not None and hx.dim() == 3 else packed.batch_sizes[0].item()

"""A drop-in for `torch.nn.GRU`."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedops.nn._recurrent import RecurrentLayer
from fusedops.nn._recurrent_stack import Weights
from fusedops.ops.gru import gru_layer


class GRU(RecurrentLayer):
    """`torch.nn.GRU`, with the same arguments, parameters and results, on the fused kernels.

        r = sigmoid(x @ W_ir.T + b_ir + h @ W_hr.T + b_hr)
        z = sigmoid(x @ W_iz.T + b_iz + h @ W_hz.T + b_hz)
        n = tanh(x @ W_in.T + b_in + r * (h @ W_hn.T + b_hn))
        h = (1 - z) * n + z * h

    The input is `[T, B, input_size]` (`[B, T, input_size]` with `batch_first`), `[T, input_size]` or a
    `PackedSequence`. The layer returns `output, h_n`.

    Args:
        reset_after: False applies the reset gate before the recurrent product, as Paddle and ONNX do by default:
            `n = tanh(x @ W_in.T + b_in + (r * h) @ W_hn.T + b_hn)`.
    """

    _STOCK = nn.GRU
    _OPERATOR = "gru"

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
        return self._forward(input, hx)

    def _run_layer(
        self, x: Tensor, states: Sequence[Tensor], weights: Weights, batch_sizes: Tensor | None
    ) -> tuple[Tensor, ...]:
        return gru_layer(x, states[0], weights, batch_sizes, self.reset_after)

    def _has_stock_cell(self) -> bool:
        return self.reset_after

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.reset_after else ", reset_after=False")

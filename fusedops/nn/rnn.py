"""A drop-in for `torch.nn.RNN`."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedops.nn._recurrent import RecurrentLayer
from fusedops.nn._recurrent_stack import Weights
from fusedops.ops.rnn import rnn_layer


class RNN(RecurrentLayer):
    """`torch.nn.RNN`, with the same arguments, parameters and results, on the fused kernels.

        h = nonlinearity(x @ W_ih.T + b_ih + h @ W_hh.T + b_hh)      # "tanh" or "relu"

    The input is `[T, B, input_size]` (`[B, T, input_size]` with `batch_first`), `[T, input_size]` or a
    `PackedSequence`. The layer returns `output, h_n`.
    """

    _STOCK = nn.RNN
    _OPERATOR = "rnn"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"RNN: nonlinearity must be 'tanh' or 'relu', got {nonlinearity!r}")
        mode = f"RNN_{nonlinearity.upper()}"
        super().__init__(
            mode, input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0, device, dtype
        )
        self.nonlinearity = nonlinearity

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
        return rnn_layer(x, states[0], weights, batch_sizes, "relu" if self.mode == "RNN_RELU" else "tanh")

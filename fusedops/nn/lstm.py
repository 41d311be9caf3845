"""A drop-in for `torch.nn.LSTM`."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedops.nn._recurrent import RecurrentLayer
from fusedops.nn._recurrent_stack import Weights
from fusedops.ops.lstm import lstm_layer

_States = tuple[Tensor, Tensor]


class LSTM(RecurrentLayer):
    """`torch.nn.LSTM`, with the same arguments, parameters and results, on the fused kernels.

        i, f, g, o = the four blocks of x @ W_ih.T + b_ih + h @ W_hh.T + b_hh
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)                      # times W_hr.T, with proj_size

    The input is `[T, B, input_size]` (`[B, T, input_size]` with `batch_first`), `[T, input_size]` or a
    `PackedSequence`. The layer returns `output, (h_n, c_n)`.
    """

    _STOCK = nn.LSTM
    _OPERATOR = "lstm"
    _STATE_NAMES = ("hx[0]", "hx[1]")
    _WEIGHT_SLOTS = 5

    # torch's forward calls these.
    check_forward_args: Any = nn.LSTM.check_forward_args
    get_expected_cell_size: Any = nn.LSTM.get_expected_cell_size
    permute_hidden: Any = nn.LSTM.permute_hidden

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, proj_size, device, dtype
        super().__init__("LSTM", input_size, hidden_size, *options)

    @overload
    def forward(self, input: PackedSequence, hx: _States | None = None) -> tuple[PackedSequence, _States]: ...

    @overload
    def forward(self, input: Tensor, hx: _States | None = None) -> tuple[Tensor, _States]: ...

    def forward(
        self, input: Tensor | PackedSequence, hx: _States | None = None
    ) -> tuple[Tensor | PackedSequence, _States]:
        return self._forward(input, hx)

    def _run_layer(
        self, x: Tensor, states: Sequence[Tensor], weights: Weights, batch_sizes: Tensor | None
    ) -> tuple[Tensor, ...]:
        return lstm_layer(x, states[0], states[1], weights, batch_sizes)

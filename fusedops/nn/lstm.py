"""A drop-in for `torch.nn.LSTM`."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedops._torch import traced_as_constant
from fusedops.nn._bypass import is_autocast
from fusedops.nn._recurrent import RecurrentLayer, Weights
from fusedops.ops.lstm import lstm_layer

_States = tuple[Tensor, Tensor]


class LSTM(RecurrentLayer):
    """`torch.nn.LSTM`, with the same arguments, parameters and results, on the fused kernels."""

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

    def _autocast_dtype(self, x: Tensor, packed: bool) -> torch.dtype | None:
        if self._is_onednns(x, packed):
            return torch.get_autocast_dtype("cpu")
        return super()._autocast_dtype(x, packed)

    def _faster_vendor(self, x: Tensor, packed: bool) -> str | None:
        if x.is_cpu and _multiplies_bfloat16() and self._is_onednns(x, packed):
            dtype = torch.get_autocast_dtype("cpu") if is_autocast(x) else x.dtype
            if dtype == torch.bfloat16:
                return "oneDNN is likely to be faster with this CPU's bfloat16 instructions"
        return super()._faster_vendor(x, packed)

    def _is_onednns(self, x: Tensor, packed: bool) -> bool:
        """Whether torch hands a call like this one to oneDNN."""
        return x.is_cpu and not (packed or self.proj_size) and _has_onednn()


@traced_as_constant
def _has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


@traced_as_constant
def _multiplies_bfloat16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))

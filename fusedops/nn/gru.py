"""A drop-in for `torch.nn.GRU`."""

from typing import Any, NoReturn, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedops.nn import _tools
from fusedops.nn._bypass import call_obstacle, dtype_obstacle, is_autocast, unusual_tensor, unusual_weight
from fusedops.nn._device_rules import compute_capability, device_obstacle, recurrence_obstacle
from fusedops.nn._unfused_calls import forget_unfused, note_unfused
from fusedops.ops.gru import gru_layer
from fusedops.ops.gru.onnx import was_packed_in_trace

WAS_TORCH_GRU = "_fusedops_was_torch_gru"  # on a patched instance, and so in pickles

_FIRST_CUDNN_WITH_BFLOAT16 = 91300

_Weights = list[Tensor | None]  # four for each direction of each layer, as `gru_layer` takes them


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
        if _tools.is_fx_leaf(self, input):
            return _tools.call_as_fx_leaf(self, input, hx)
        x, batch_sizes = input[:2] if isinstance(input, PackedSequence) else (input, None)
        if self._is_traced_as_stock(batch_sizes):
            return self._run_torchs(input, hx)
        weights = self._weights()
        # torch has no such cell as `reset_after=False`, so there the operator has the last word.
        if self.reset_after and (obstacle := self._call_obstacle(x, hx, weights)):
            result = self._run_torchs(input, hx)
            note_unfused(self, obstacle, GRU._obstacle)
            return result
        if isinstance(weights[0], Tensor) and dtype_obstacle(x, weights[0]):
            raise ValueError(f"GRU: input must have the weights' dtype, {weights[0].dtype}, got {x.dtype}")
        forget_unfused(self)
        if not (x.is_cuda and is_autocast(x)):
            return self._run(input, hx, weights, None)
        dtype = _cuda_autocast_dtype(x.device, x.dtype, torch.get_autocast_dtype("cuda"), torch.backends.cudnn.enabled)
        with torch.autocast("cuda", enabled=False):
            return self._run(input, hx, weights, dtype)

    def _is_patched(self) -> bool:
        return WAS_TORCH_GRU in self.__dict__

    def _is_traced_as_stock(self, batch_sizes: Tensor | None) -> bool:
        """The operator has an ONNX node of its own, which unlike torch's takes sequences that arrive packed."""
        if not (self.reset_after and self._is_patched() and torch.jit.is_tracing()):
            return False
        return batch_sizes is None or not _tools.is_exporting_to_onnx() or was_packed_in_trace(batch_sizes)

    def _obstacle(self) -> str | None:
        # The parameters, since to read a parametrized weight is to run someone's code.
        weights: list[Any] = list(self.parameters())
        if not (self.reset_after and weights):
            return None
        return _weights_obstacle(weights, in_call=False) or self._device_obstacle(weights[0], load=False)

    def _call_obstacle(self, x: Any, hx: Any, weights: list[Any]) -> str | None:
        if obstacle := _weights_obstacle(weights, in_call=True) or call_obstacle(x) or dtype_obstacle(x, weights[0]):
            return obstacle
        if hx is not None and (kind := unusual_tensor(hx)):
            return f"`hx` is {kind}"
        if hx is not None and dtype_obstacle(hx, weights[0]):
            return f"`hx` is {hx.dtype} and its weights are {weights[0].dtype}"
        return None if _tools.is_exporting_to_onnx() else self._device_obstacle(x, load=True)

    def _device_obstacle(self, x: Tensor, load: bool) -> str | None:
        patched = self._is_patched()
        slower = recurrence_obstacle(x, self.hidden_size) if patched else None
        # torch's GRU would break the graph, or tie it to one length.
        if slower and not _tools.needs_whole_graph():
            return slower
        return device_obstacle("gru", x, x.dtype, patched=patched, load=load)

    def _run_torchs(self, input: Any, hx: Any) -> Any:
        forward: Any = nn.GRU.forward
        if torch.compiler.is_dynamo_compiling() and not _tools.needs_whole_graph():
            forward = torch.compiler.disable(forward)  # Dynamo would unroll it, and so leaves a stock one alone
        return forward(self, input, hx)

    def _run(
        self, input: Tensor | PackedSequence, hx: Tensor | None, weights: _Weights, dtype: torch.dtype | None
    ) -> tuple[Tensor | PackedSequence, Tensor]:
        """In `dtype`, if one is given."""
        if dtype is not None:
            input = input._replace(data=input.data.to(dtype)) if isinstance(input, PackedSequence) else input.to(dtype)
            hx, *weights = (None if tensor is None else tensor.to(dtype) for tensor in (hx, *weights))
        if isinstance(input, PackedSequence):
            data, batch_sizes, sorted_indices, unsorted_indices = input
            count = _count_sequences(input, hx)
            if hx is not None and hx.dim() == 3 and hx.shape[1] >= count:
                hx = self.permute_hidden(hx, sorted_indices)  # as in torch, this leaves out any spare states
            first = self._first_states(data, hx, count)
            out, h_n = self._run_layers(data, first, weights, batch_sizes)
            packed = PackedSequence(out, batch_sizes, sorted_indices, unsorted_indices)
            return packed, self.permute_hidden(h_n, unsorted_indices)
        if input.dim() == 2:
            out, h_n = self._run_layers(input.unsqueeze(1), self._first_states(input, hx).unsqueeze(1), weights)
            return out.squeeze(1), h_n.squeeze(1)
        if input.dim() != 3:
            raise ValueError(f"GRU: input must have 2 or 3 dimensions, got {input.dim()}")
        steps = input.transpose(0, 1) if self.batch_first else input
        out, h_n = self._run_layers(steps, self._first_states(input, hx, steps.shape[1]), weights)
        return out.transpose(0, 1) if self.batch_first else out, h_n

    def _first_states(self, input: Tensor, hx: Tensor | None, *batch: Any) -> Tensor:
        shape = (len(self._all_weights), *batch, self.hidden_size)
        if hx is None:
            return torch.zeros(shape, dtype=input.dtype, device=input.device)
        if hx.shape != shape:
            raise RuntimeError(f"GRU: hx must have shape {list(shape)}, got {list(hx.shape)}")
        return hx

    def _run_layers(
        self, x: Tensor, hx: Tensor, weights: _Weights, batch_sizes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if x.shape[-1] != self.input_size:
            raise RuntimeError(f"GRU: input.size(-1) must be input_size, {self.input_size}, got {x.shape[-1]}")
        if self.num_layers == 1:
            return gru_layer(x, hx, weights, batch_sizes, self.reset_after)
        lasts = []
        for layer, first in enumerate(hx.chunk(self.num_layers)):
            if layer > 0 and self.training and self.dropout > 0:
                x = nn.functional.dropout(x, self.dropout)
            x, last = gru_layer(x, first, weights[8 * layer : 8 * layer + 8], batch_sizes, self.reset_after)
            lasts.append(last)
        return x, torch.cat(lasts)

    def _weights(self) -> _Weights:
        # By name, not from RNNBase's cached list, which functional_call and parametrizations leave stale.
        weights: _Weights = [None] * (8 * self.num_layers)
        stride, parameters = 4 if self.bidirectional else 8, self._parameters
        for index, names in enumerate(self._all_weights):
            for kind, name in enumerate(names):
                weights[stride * index + kind] = parameters[name] if name in parameters else getattr(self, name)
        return weights

    def __prepare_scriptable__(self) -> NoReturn:
        _tools.refuse_script(self, self._is_patched())

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.reset_after else ", reset_after=False")


def _weights_obstacle(weights: _Weights, in_call: bool) -> str | None:
    for weight in weights:
        if weight is not None and (kind := unusual_weight(weight, in_call)):
            return f"it holds {kind}"
    return None


@_tools.traced_as_constant
def _cuda_autocast_dtype(device: torch.device, given: torch.dtype, lower: torch.dtype, cudnn: bool) -> torch.dtype:
    """torch runs cuDNN's recurrences in float16 whatever dtype autocast was given, and its own in that dtype."""
    if cudnn and given == torch.bfloat16 and (capability := compute_capability(device)) is not None:
        cudnn = capability >= 8 and (torch.backends.cudnn.version() or 0) >= _FIRST_CUDNN_WITH_BFLOAT16
    return torch.float16 if cudnn else lower


def _count_sequences(packed: PackedSequence, hx: Tensor | None) -> Any:
    """From a shape if there is one, since tracing cannot see values. The kernel checks that the two agree."""
    if packed.sorted_indices is not None:
        return packed.sorted_indices.shape[0]
    if hx is not None and hx.dim() == 3:
        return hx.shape[1]
    return packed.batch_sizes[0] if torch.jit.is_tracing() else packed.batch_sizes[0].item()

"""What the drop-ins for torch's recurrent layers share: the forms of input, the stack of layers, and the guards."""

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedops.nn import _tools
from fusedops.nn._bypass import call_obstacle, dtype_obstacle, is_autocast, unusual_tensor, unusual_weight
from fusedops.nn._device_rules import compute_capability, device_obstacle, recurrence_obstacle
from fusedops.nn._unfused_calls import forget_unfused, note_unfused
from fusedops.ops._recurrent.onnx import was_packed_in_trace

WAS_TORCH_LAYER = "_fusedops_was_torch_gru"  # on a patched instance of any of the layers; pickles fix the name

_FIRST_CUDNN_WITH_BFLOAT16 = 91300

Weights = list[Tensor | None]  # for both directions of each layer, as the operators take them


class RecurrentLayer(nn.RNNBase):
    """The layers derive from RNNBase because torch.compile refuses every subclass of torch's own three.

    They need no attribute that torch's lack, so one of those becomes one of these by a change of __class__ alone.
    """

    _STOCK: ClassVar[type[nn.RNNBase]]
    _OPERATOR: ClassVar[str]
    _STATE_NAMES: ClassVar[tuple[str, ...]] = ("hx",)
    _WEIGHT_SLOTS: ClassVar[int] = 4  # for each direction

    def _run_layer(
        self, x: Tensor, states: Sequence[Tensor], weights: Weights, batch_sizes: Tensor | None
    ) -> tuple[Tensor, ...]:
        """The output, then the last states."""
        raise NotImplementedError

    def _has_stock_cell(self) -> bool:
        return True

    def _autocast_dtype(self, x: Tensor, packed: bool) -> torch.dtype | None:
        """The dtype in which a vendor's kernel runs the whole of torch's layer under autocast, if one does."""
        if not x.is_cuda:
            return None
        return _cuda_autocast_dtype(x.device, x.dtype, torch.get_autocast_dtype("cuda"), torch.backends.cudnn.enabled)

    def _faster_vendor(self, x: Tensor, packed: bool) -> str | None:
        return recurrence_obstacle(x, self.hidden_size)

    def _forward(self, input: Any, hx: Any) -> Any:
        if _tools.is_fx_leaf(self, input):
            return _tools.call_as_fx_leaf(self, input, hx)
        x, batch_sizes = input[:2] if isinstance(input, PackedSequence) else (input, None)
        if self._is_traced_as_stock(batch_sizes):
            return self._run_torchs(input, hx)
        weights, packed = self._weights(), batch_sizes is not None
        single = len(self._STATE_NAMES) == 1
        states = (hx,) if single and hx is not None else hx
        # For a cell that torch lacks, the operator has the last word.
        if self._has_stock_cell() and (obstacle := self._call_obstacle(x, packed, states, weights)):
            result = self._run_torchs(input, hx)
            note_unfused(self, obstacle, RecurrentLayer._obstacle)
            return result
        if isinstance(weights[0], Tensor) and dtype_obstacle(x, weights[0]):
            raise ValueError(f"{self._title()}: input must have the weights' dtype, {weights[0].dtype}, got {x.dtype}")
        forget_unfused(self)
        if is_autocast(x) and (dtype := self._autocast_dtype(x, packed)) is not None:
            with torch.autocast(x.device.type, enabled=False):
                out, lasts = self._run_in(dtype, input, states, weights)
        else:
            out, lasts = self._run(input, states, weights)
        return out, lasts[0] if single else tuple(lasts)

    def _title(self) -> str:
        return self._STOCK.__name__

    def _is_patched(self) -> bool:
        return WAS_TORCH_LAYER in self.__dict__

    def _is_traced_as_stock(self, batch_sizes: Tensor | None) -> bool:
        """The operators have ONNX nodes of their own, which unlike torch's take sequences that arrive packed."""
        if not (self._is_patched() and self._has_stock_cell() and torch.jit.is_tracing()):
            return False
        return batch_sizes is None or not _tools.is_exporting_to_onnx() or was_packed_in_trace(batch_sizes)

    def _obstacle(self) -> str | None:
        # The parameters, since to read a parametrized weight is to run someone's code.
        weights: list[Any] = list(self.parameters())
        if not (self._has_stock_cell() and weights):
            return None
        return _weights_obstacle(weights, in_call=False) or self._device_obstacle(weights[0], packed=True, load=False)

    def _call_obstacle(self, x: Any, packed: bool, states: Any, weights: list[Any]) -> str | None:
        if obstacle := _weights_obstacle(weights, in_call=True) or call_obstacle(x) or dtype_obstacle(x, weights[0]):
            return obstacle
        if states is not None:
            if not isinstance(states, (tuple, list)) or len(states) != len(self._STATE_NAMES):
                return "`hx` is not a pair of tensors"
            for name, state in zip(self._STATE_NAMES, states, strict=True):
                if kind := unusual_tensor(state):
                    return f"`{name}` is {kind}"
                if dtype_obstacle(state, weights[0]):
                    return f"`{name}` is {state.dtype} and its weights are {weights[0].dtype}"
        return None if _tools.is_exporting_to_onnx() else self._device_obstacle(x, packed, load=True)

    def _device_obstacle(self, x: Tensor, packed: bool, load: bool) -> str | None:
        patched = self._is_patched()
        slower = self._faster_vendor(x, packed) if patched else None
        # torch's layer would break the graph, or tie it to one length.
        if slower and not _tools.needs_whole_graph():
            return slower
        return device_obstacle(self._OPERATOR, x, x.dtype, patched=patched, load=load)

    def _run_torchs(self, input: Any, hx: Any) -> Any:
        forward: Any = self._STOCK.forward
        if torch.compiler.is_dynamo_compiling() and not _tools.needs_whole_graph():
            forward = torch.compiler.disable(forward)  # Dynamo would unroll it, and so leaves a stock one alone
        return forward(self, input, hx)

    def _run_in(self, dtype: torch.dtype, input: Any, states: Any, weights: Weights) -> tuple[Any, Sequence[Tensor]]:
        input = input._replace(data=input.data.to(dtype)) if isinstance(input, PackedSequence) else input.to(dtype)
        states = None if states is None else [state.to(dtype) for state in states]
        return self._run(input, states, [None if weight is None else weight.to(dtype) for weight in weights])

    def _run(self, input: Any, states: Sequence[Tensor] | None, weights: Weights) -> tuple[Any, Sequence[Tensor]]:
        if isinstance(input, PackedSequence):
            return self._run_packed(input, states, weights)
        if input.dim() == 2:
            firsts = [state.unsqueeze(1) for state in self._first_states(input, states)]
            out, *lasts = self._run_layers(input.unsqueeze(1), firsts, weights)
            return out.squeeze(1), [last.squeeze(1) for last in lasts]
        if input.dim() != 3:
            raise ValueError(f"{self._title()}: input must have 2 or 3 dimensions, got {input.dim()}")
        steps = input.transpose(0, 1) if self.batch_first else input
        out, *lasts = self._run_layers(steps, self._first_states(input, states, steps.shape[1]), weights)
        return out.transpose(0, 1) if self.batch_first else out, lasts

    def _run_packed(
        self, input: PackedSequence, states: Sequence[Tensor] | None, weights: Weights
    ) -> tuple[PackedSequence, Sequence[Tensor]]:
        data, batch_sizes, sorted_indices, unsorted_indices = input
        count = _count_sequences(input, states)
        if states is not None and sorted_indices is not None:
            # As in torch, this leaves out any spare states.
            states = [s.index_select(1, sorted_indices) if s.dim() == 3 and s.shape[1] >= count else s for s in states]
        out, *lasts = self._run_layers(data, self._first_states(data, states, count), weights, batch_sizes)
        if unsorted_indices is not None:
            lasts = [last.index_select(1, unsorted_indices) for last in lasts]
        return PackedSequence(out, batch_sizes, sorted_indices, unsorted_indices), lasts

    def _first_states(self, input: Tensor, states: Sequence[Tensor] | None, *batch: Any) -> Sequence[Tensor]:
        widths = (self.proj_size or self.hidden_size, self.hidden_size)[: len(self._STATE_NAMES)]
        shapes = [(len(self._all_weights), *batch, width) for width in widths]
        if states is None:
            return [torch.zeros(shape, dtype=input.dtype, device=input.device) for shape in shapes]
        for name, state, shape in zip(self._STATE_NAMES, states, shapes, strict=True):
            if state.shape != shape:
                raise RuntimeError(f"{self._title()}: {name} must have shape {list(shape)}, got {list(state.shape)}")
        return states

    def _run_layers(
        self, x: Tensor, states: Sequence[Tensor], weights: Weights, batch_sizes: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        if x.shape[-1] != self.input_size:
            raise RuntimeError(
                f"{self._title()}: input.size(-1) must be input_size, {self.input_size}, got {x.shape[-1]}"
            )
        if self.num_layers == 1:
            return self._run_layer(x, states, weights, batch_sizes)
        count, lasts = 2 * self._WEIGHT_SLOTS, []
        for layer, firsts in enumerate(zip(*[state.chunk(self.num_layers) for state in states], strict=True)):
            if layer > 0 and self.training and self.dropout > 0:
                x = nn.functional.dropout(x, self.dropout)
            x, *last = self._run_layer(x, firsts, weights[count * layer : count * (layer + 1)], batch_sizes)
            lasts.append(last)
        return x, *[torch.cat(each) for each in zip(*lasts, strict=True)]

    def _weights(self) -> Weights:
        # By name, not from RNNBase's cached list, which functional_call and parametrizations leave stale.
        slots, parameters = self._WEIGHT_SLOTS, self._parameters
        weights: Weights = [None] * (2 * slots * self.num_layers)
        stride = slots if self.bidirectional else 2 * slots
        for index, names in enumerate(self._all_weights):
            places = (0, 1, 4) if len(names) == 3 else (0, 1, 2, 3, 4)  # a projection may come without biases
            for place, name in zip(places, names, strict=False):
                weights[stride * index + place] = parameters[name] if name in parameters else getattr(self, name)
        return weights

    def __prepare_scriptable__(self) -> NoReturn:
        _tools.refuse_script(self, self._is_patched())


def _weights_obstacle(weights: Weights, in_call: bool) -> str | None:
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


def _count_sequences(packed: PackedSequence, states: Sequence[Tensor] | None) -> Any:
    """From a shape if there is one, since tracing cannot see values. The kernel checks that the two agree."""
    if packed.sorted_indices is not None:
        return packed.sorted_indices.shape[0]
    if states is not None and states[0].dim() == 3:
        return states[0].shape[1]
    return packed.batch_sizes[0] if torch.jit.is_tracing() else packed.batch_sizes[0].item()

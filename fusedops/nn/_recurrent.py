"""What the drop-ins for torch's recurrent layers share: the forms of input, the stack of layers, and the guards."""

from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fusedops._torch import dynamo_forbids_breaks
from fusedops.nn import _recurrent_stack
from fusedops.nn._recurrent_stack import Weights
from fusedops.ops.packed.layers import takes_recurrence
from fusedops.policy import outcomes, tools
from fusedops.policy.devices import device_obstacle, dropout_obstacle
from fusedops.policy.guards import (
    NOT_INFERENCE,
    call_obstacle,
    dtype_obstacle,
    holding_obstacle,
    is_autocast,
    is_frozen,
    unusual_tensor,
)
from fusedops.runtime.stored.released import reopen_recurrent_layer


class RecurrentLayer(nn.RNNBase):
    """The layers derive from RNNBase because torch.compile refuses every subclass of torch's own three."""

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

    def _forward(self, input: Any, hx: Any) -> Any:
        if tools.is_fx_leaf(self, input):
            return tools.call_as_fx_leaf(self, input, hx)
        x, batch_sizes = input[:2] if isinstance(input, PackedSequence) else (input, None)
        weights, packed = self._weights(), batch_sizes is not None
        single = len(self._STATE_NAMES) == 1
        states = (hx,) if single and hx is not None else hx
        # A cell that torch lacks has no fallback, so its operator runs, or raises.
        if self._has_stock_cell() and (
            obstacle := outcomes.as_in_first_run(self, RecurrentLayer._call_obstacle, x, states, weights)
        ):
            result = self._run_torchs(input, hx)
            outcomes.note_unfused(self, obstacle, RecurrentLayer._obstacle)
            return result
        if isinstance(weights[0], Tensor) and dtype_obstacle(x, weights[0]):
            raise ValueError(f"{self._title()}: input must have the weights' dtype, {weights[0].dtype}, got {x.dtype}")
        outcomes.note_block(self, None)
        is_plain_lstm = self.mode == "LSTM" and not (packed or self.proj_size)
        if is_autocast(x) and (dtype := _recurrent_stack.autocast_dtype(x, is_plain_lstm)) is not None:
            with torch.autocast(x.device.type, enabled=False):
                out, lasts = self._run_in(dtype, input, states, weights)
        else:
            out, lasts = self._run(input, states, weights)
        return out, lasts[0] if single else tuple(lasts)

    def _title(self) -> str:
        return self._STOCK.__name__

    def _obstacle(self) -> str | None:
        # Not the weights by name, since reading a parametrized one would run the user's code.
        weights: list[Any] = list(self.parameters())
        if not (self._has_stock_cell() and weights):
            return None
        return holding_obstacle(weights, in_call=False) or self._device_obstacle(weights[0], load=False)

    def _call_obstacle(self, x: Any, states: Any, weights: list[Any]) -> str | None:
        if obstacle := holding_obstacle(weights, in_call=True) or call_obstacle(x) or dtype_obstacle(x, weights[0]):
            return obstacle
        if states is not None:
            if not isinstance(states, (tuple, list)) or len(states) != len(self._STATE_NAMES):
                return "`hx` is not a pair of tensors"
            for name, state in zip(self._STATE_NAMES, states, strict=True):
                if kind := unusual_tensor(state):
                    return f"`{name}` is {kind}"
                if dtype_obstacle(state, weights[0]):
                    return f"`{name}` is {state.dtype} and its weights are {weights[0].dtype}"
        if self.training and self.dropout > 0 and (obstacle := dropout_obstacle(x, patched=False)):
            return obstacle
        if any(map(is_frozen, weights)):
            return None if takes_recurrence(x, states or (), weights) else NOT_INFERENCE
        return None if tools.is_exporting_to_onnx() else self._device_obstacle(x, load=True)

    def _device_obstacle(self, x: Tensor, load: bool) -> str | None:
        return device_obstacle(self._OPERATOR, x, x.dtype, patched=False, load=load)

    def _run_torchs(self, input: Any, hx: Any) -> Any:
        forward: Any = self._STOCK.forward
        if torch.compiler.is_dynamo_compiling() and not dynamo_forbids_breaks():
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
        rate = self.dropout if self.training else 0.0
        is_packed = is_frozen(weights[0]) and self._has_stock_cell()
        layer = _recurrent_stack.frozen_layer(self.mode) if is_packed else self._run_layer
        return _recurrent_stack.run(layer, self.num_layers, rate, x, states, weights, batch_sizes)

    def _weights(self) -> Weights:
        # By name, not from RNNBase's cached list, which functional_call and parametrizations leave stale.
        own: dict[str, Any] = self._parameters
        directions = [
            [own[name] if name in own else getattr(self, name) for name in each] for each in self._all_weights
        ]
        return _recurrent_stack.in_slots(directions, self._WEIGHT_SLOTS, self.bidirectional)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        reopen_recurrent_layer(self, self._STOCK)

    def __prepare_scriptable__(self) -> NoReturn:
        tools.refuse_script(self, patched=False)


def _count_sequences(packed: PackedSequence, states: Sequence[Tensor] | None) -> Any:
    """From a shape if there is one, since tracing cannot see values. The kernel checks that the two agree."""
    if packed.sorted_indices is not None:
        return packed.sorted_indices.shape[0]
    if states is not None and states[0].dim() == 3:
        return states[0].shape[1]
    return packed.batch_sizes[0] if torch.jit.is_tracing() else packed.batch_sizes[0].item()

"""A feed-forward, plain or gated, with any of two dropouts, a residual connection and a layer norm."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import torch
from torch import Tensor

from fusedops.nn._feedforward_call import FeedForwardCall, Norm
from fusedops.ops.packed.layers import Projection
from fusedops.patching.patterns.algebra import ACTIVATIONS, INPUT, Atom, Expression, Unrecognised, atom
from fusedops.patching.recording import Recording
from fusedops.policy.devices import dropout_obstacle
from fusedops.policy.guards import NOT_INFERENCE, dtype_obstacle, is_autocast, is_frozen
from fusedops.policy.outcomes import Declined

_NO_FORMULA = "it computes something that no operator does"

# Tensors are indices among the values of the facts.
_Linear = tuple[int, int | None, bool]  # the weight, the bias, and whether the weight is [outputs, inputs]
_LayerNorm = tuple[int | None, int | None, float]  # the weight, the bias and epsilon


@dataclass(frozen=True)
class FeedForward:
    operator: str
    width: int
    first: _Linear
    up: _Linear | None  # the layer whose result the activation gates
    gate_half: int | None  # or else which half of `first` gates the other
    last: _Linear
    activation: str
    rates: tuple[float, float]
    norm: _LayerNorm | None
    norm_first: bool
    add_residual: bool
    tensors: tuple[int, ...]
    saves_input: frozenset[str]

    def obstacle(self, values: list[Any], x: Tensor) -> str | None:
        if x.shape[-1] != self.width:
            return "its input is not as wide as its first layer"
        for layer in (self.first, self.up, self.last):
            if layer is not None and (obstacle := dtype_obstacle(x, values[layer[0]])):
                return obstacle
        return dropout_obstacle(x, patched=True) if max(self.rates) > 0 else None

    def run(self, values: list[Any], x: Tensor) -> Tensor | Declined:
        first, up = _projection(values, self.first), None if self.up is None else _projection(values, self.up)
        if self.gate_half is not None:
            # Split in the layout of the parameter, which its gradient then has too.
            weights, biases = (
                first[0].chunk(2, 0 if first[2] else 1),
                (None, None) if first[1] is None else first[1].chunk(2),
            )
            halves = [(weight, bias, first[2]) for weight, bias in zip(weights, biases, strict=True)]
            first, up = halves[self.gate_half], halves[1 - self.gate_half]
        norm = None
        if self.norm is not None:
            norm = Norm(_tensor(values, self.norm[0]), _tensor(values, self.norm[1]), self.norm[2], self.norm_first)
        last = _projection(values, self.last)
        call = FeedForwardCall(first, up, last, self.activation, self.rates, norm, self.add_residual)
        if is_frozen(first[0]) or is_frozen(last[0]) or (up is not None and is_frozen(up[0])):
            out = call.run_frozen(x)
            return Declined(NOT_INFERENCE) if out is None else out
        return call.run(x.clone() if self._must_copy(values, x) else x)

    def _must_copy(self, values: list[Any], x: Tensor) -> bool:
        """The operator saves its input, which the caller may go on to change unless the stock code saves it too."""
        if not torch.is_grad_enabled() or not (x.requires_grad or any(values[i].requires_grad for i in self.tensors)):
            return False
        if is_autocast(x) or not x.is_contiguous():
            return True
        if self.norm_first:
            return not ("layer_norm" in self.saves_input and x.requires_grad)
        return self.saves_input.isdisjoint(("linear", "addmm")) or not values[self.first[0]].requires_grad


def _tensor(values: list[Any], index: int | None) -> Any:
    return None if index is None else values[index]


def _projection(values: list[Any], layer: _Linear) -> Projection:
    return values[layer[0]], _tensor(values, layer[1]), layer[2]


def match(recording: Recording, values: list[Any]) -> FeedForward:
    """Peels the recorded expression from its result back to the input. Raises Unrecognised if it does not fit."""
    value, last_norm = recording.value.peel("layer_norm")
    inner = value.without(INPUT)
    add_residual = inner != value
    value, rate2 = inner.peel("dropout")
    value, last = value.peel("linear")
    hidden, rate1 = value.peel("dropout")
    if last is None:
        raise Unrecognised(_NO_FORMULA)
    activation, gate, gated = _activation(hidden)
    gate, gate_half = gate.peel("half")
    x, first = gate.peel("linear")
    up = None
    if gate_half is not None:
        fits = gated == atom("half", gate, 1 - gate_half)
    else:
        up_input, up = (x, None) if gated is None else gated.peel("linear")
        fits = up_input == x and (gated is None or up is not None)
    x, first_norm = x.peel("layer_norm")
    if not fits or x != INPUT or first is None or (first_norm and last_norm):
        raise Unrecognised(_NO_FORMULA)
    norm = first_norm or last_norm
    if recording.layers != sum(part is not None for part in (first, up, last, rate1, rate2, norm)):
        raise Unrecognised("it calls a layer twice, or does not use a layer's result")
    _check_shapes(values, recording.width, first, up, last, gate_half, add_residual or gated is None)
    if recording.depends_on_dtypes and recording.dtype != _result_dtype(recording, add_residual, bool(last_norm)):
        raise Unrecognised("it converts its result")
    return FeedForward(
        operator="feedforward" if gated is None else "gated_feedforward",
        width=recording.width,
        first=first,
        up=up,
        gate_half=gate_half,
        last=last,
        activation=activation,
        rates=(rate1 or 0.0, rate2 or 0.0),
        norm=norm,
        norm_first=bool(first_norm),
        add_residual=add_residual,
        tensors=tuple(index for part in (first, up, last, norm) if part for index in part[:2] if index is not None),
        saves_input=frozenset(recording.saves_input),
    )


def _activation(hidden: Expression) -> tuple[str, Expression, Expression | None]:
    """The activation's name, its argument, and what it gates."""
    projections = [atom(*each) for each in set(_projections(hidden))]
    for gate, *gated in permutations(projections) if len(projections) in (1, 2) else ():
        for name, activation in ACTIVATIONS.items():
            if hidden == activation(gate) * (gated[0] if gated else 1.0):
                return name, gate, gated[0] if gated else None
    raise Unrecognised("what lies between its linear layers is not relu, gelu or silu, plain or gated")


def _projections(value: Expression) -> Iterator[Atom]:
    """The results of linear layers that `value` is an elementwise function of."""
    for each in value.atoms():
        if each.kind in ("linear", "half"):
            yield each
        elif each.argument:
            yield from _projections(each.argument)


def _check_shapes(
    values: list[Any], width: int, first: _Linear, up: _Linear | None, last: _Linear, half: int | None, returns: bool
) -> None:
    """torch would broadcast a bias, a gate or a result that is one element wide."""

    def outputs(layer: _Linear) -> int:
        return int(values[layer[0]].shape[0 if layer[2] else 1])

    if returns and outputs(last) != width:
        raise Unrecognised("its last layer does not return to the width of its input")
    biases_fit = all(values[each[1]].shape == (outputs(each),) for each in (first, up, last) if each and each[1])
    if not biases_fit or (up and outputs(up) != outputs(first)) or (half is not None and outputs(first) % 2):
        raise Unrecognised("its layers' widths do not fit each other")


def _result_dtype(recording: Recording, add_residual: bool, ends_in_norm: bool) -> torch.dtype:
    """The dtype that the operator's formula gives, without any cast."""
    given, autocast, is_on_gpu = recording.dtypes
    if ends_in_norm and autocast and is_on_gpu:
        return torch.float32
    return torch.promote_types(given, autocast or given) if add_residual else autocast or given

"""Compares what a method computes with the formulas of the operators."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from typing import Any

import torch

from fusedops.nn._feedforward_block import FeedForwardBlock
from fusedops.nn._norm_block import NormBlock
from fusedops.patching.recognition import symbols
from fusedops.patching.recognition.algebra import ACTIVATIONS, INPUT, Atom, Expression, atom, inverse_rms
from fusedops.patching.recognition.tracing import Trace

_NO_FORMULA = "it computes something that no operator does"


def match(trace: Trace) -> FeedForwardBlock | NormBlock | str:
    """The block that the traced method is, or why it is none."""
    if trace.result is None:
        return str(trace.run.failure)
    value, dtype = symbols.value_of(trace.result), symbols.dtype_of(trace.result)
    if not trace.layers:
        trace.run.depends_on_dtypes = True
        return (dtype and _norm(value, dtype, trace)) or _NO_FORMULA
    block = _feedforward(value)
    if isinstance(block, str):
        return block
    if set(trace.layers) != set(block.paths):
        return "it calls a layer whose result it does not use"
    if trace.run.depends_on_dtypes and dtype != _result_dtype(block, trace):
        return "it converts its result"
    return block


def _norm(value: Expression, dtype: torch.dtype, trace: Trace) -> NormBlock | None:
    root = next((each.argument for each in value.atoms() if each.kind == "power"), None)
    if root is None or (epsilon := root.constant_term()) < 0:
        return None
    normalised, block = INPUT * inverse_rms(INPUT, epsilon), NormBlock(epsilon, dtype, width=trace.run.norm_width)
    if value == normalised:
        return block
    for path in trace.parameters:
        for offset in (0, 1):
            if value == normalised * (atom("parameter", None, path) + offset):
                return replace(block, weight=path, offset=offset)
    return None


def _peel(value: Expression, kind: str) -> tuple[Expression, Any]:
    """The argument and the detail of the atom that `value` is; or else `value`, and None."""
    outer = value.as_atom(kind)
    return (outer.argument, outer.detail) if outer and outer.argument else (value, None)


def _peel_dropout(value: Expression) -> tuple[Expression, str | float | None]:
    value, detail = _peel(value, "dropout")
    return value, detail and detail[1]


def _projections(value: Expression) -> Iterator[Atom]:
    """The results of linear layers that `value` is an elementwise function of."""
    for each in value.atoms():
        if each.kind in ("linear", "half"):
            yield each
        elif each.argument:
            yield from _projections(each.argument)


def _feedforward(value: Expression) -> FeedForwardBlock | str:
    value, last_norm = _peel(value, "layer_norm")
    add_residual = any(each.kind == "input" for each in value.atoms())
    value, dropout2 = _peel_dropout(value - INPUT if add_residual else value)
    value, linear2 = _peel(value, "linear")
    hidden, dropout1 = _peel_dropout(value)
    projections = [atom(*each) for each in set(_projections(hidden))]
    if linear2 is None or len(projections) not in (1, 2):
        return _NO_FORMULA
    for gate, *ups in permutations(projections):
        for name, activation in ACTIVATIONS.items():
            if hidden == activation(gate) * (ups[0] if ups else 1.0):
                block = FeedForwardBlock(
                    "", linear2, None, dropout1, dropout2, last_norm, add_residual=add_residual, activation_name=name
                )
                return _with_first_layers(block, gate, *ups) or _NO_FORMULA
    return "what lies between its linear layers is not relu, gelu or silu, plain or gated"


def _with_first_layers(
    block: FeedForwardBlock, gate: Expression, up: Expression | None = None
) -> FeedForwardBlock | None:
    gate, gate_half = _peel(gate, "half")
    x, linear1 = _peel(gate, "linear")
    up_path = None
    if gate_half is not None:
        if up != atom("half", gate, 1 - gate_half):
            return None
    elif up is not None:
        up_input, up_path = _peel(up, "linear")
        if up_path is None or up_input != x:
            return None
    x, first_norm = _peel(x, "layer_norm")
    if x != INPUT or linear1 is None or (first_norm and block.norm):
        return None
    norm = first_norm or block.norm
    return replace(block, linear1=linear1, up=up_path, gate_half=gate_half, norm=norm, norm_first=bool(first_norm))


def _result_dtype(block: FeedForwardBlock, trace: Trace) -> torch.dtype:
    """That of the block's formula, which has no casts."""
    given, autocast = trace.run.dtype, trace.run.autocast
    product = autocast[1] if autocast else given
    if block.norm and not block.norm_first and autocast and autocast[0] != "cpu":
        return torch.float32
    return torch.promote_types(given, product) if block.add_residual else product

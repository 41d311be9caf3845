"""Runs the real code of a recognised block beside the formula that it was taken for, on a miniature of the block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedops.nn._bypass import find, weight_and_bias
from fusedops.nn._feedforward_block import FeedForwardBlock
from fusedops.nn._norm_block import NormBlock
from fusedops.ops.feedforward.formula import ACTIVATIONS
from fusedops.patching import trials
from fusedops.patching.recognition.tracing import Trace

_ROWS, _WIDTH, _HIDDEN = (2, 3), 6, 10
_MARKED_RATE = 0.25


class _MarkedDropout(TorchFunctionMode):
    """Puts a function of the rate and the element's place for dropout, so that both sides can be compared."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_marked if function is F.dropout else function)(*args, **(kwargs or {}))


def _marked(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    factors = 1 + p * training * torch.arange(input.shape[-1]).cos()
    return input.mul_(factors) if inplace else input * factors


def disagreement(
    module: nn.Module, method: str, block: FeedForwardBlock | NormBlock, trace: Trace, training: bool | None
) -> str | None:
    def run_trial() -> str | None:
        draw = trials.Draw(torch.promote_types(trace.run.dtype, torch.float32))
        small = trials.replica(module, draw, {*trace.called, *trace.layers, *trace.parameters}, training, shrink=True)
        if isinstance(block, NormBlock):
            width = block.width or _WIDTH
            for path in trace.parameters:
                owner, _, name = path.rpartition(".")
                vars(small.get_submodule(owner))[name] = draw.parameter(width)
        else:
            width = _WIDTH
            _shrink_layers(small, block, draw)
        formula = _norm if isinstance(block, NormBlock) else _feedforward
        with _MarkedDropout():
            return trials.disagreement(
                getattr(small, method), lambda x: formula(small, block, x), [draw(*_ROWS, width)], draw.parameters
            )

    return trials.in_isolation(run_trial)


def _shrink_layers(small: nn.Module, block: FeedForwardBlock, draw: trials.Draw) -> None:
    """Layers are not looked into, so plain ones take their place."""
    first = _HIDDEN * (1 if block.gate_half is None else 2)
    shapes = {block.linear1: (first, _WIDTH), block.up: (_HIDDEN, _WIDTH), block.linear2: (_WIDTH, _HIDDEN)}
    for path in block.paths:
        if path in shapes:
            layer: nn.Module = nn.Linear(*shapes[path][::-1], device="meta")
        else:
            layer = nn.LayerNorm(_WIDTH, device="meta") if path == block.norm else nn.Dropout(_MARKED_RATE)
        owner, _, name = path.rpartition(".")
        small.get_submodule(owner)._modules[name] = trials.replica(layer, draw)


def _norm(small: nn.Module, block: Any, x: Tensor) -> Tensor:
    scale = find(small, block.weight.split(".")) + block.offset if block.weight else 1
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + block.epsilon) * scale


def _feedforward(small: nn.Module, block: Any, x: Tensor) -> Tensor:
    def linear(path: str, x: Tensor) -> Tensor:
        return F.linear(x, *weight_and_bias(small.get_submodule(path)))

    def dropout(source: str | float | None, x: Tensor) -> Tensor:
        return _marked(x, _MARKED_RATE if isinstance(source, str) else source or 0.0)

    norm = small.get_submodule(block.norm) if block.norm else nn.Identity().forward
    a = norm(x) if block.norm_first else x
    gate, up = linear(block.linear1, a), linear(block.up, a) if block.up else 1
    if block.gate_half is not None:
        gate, up = gate.chunk(2, -1)[:: -1 if block.gate_half else 1]
    y = dropout(
        block.dropout2, linear(block.linear2, dropout(block.dropout1, ACTIVATIONS[block.activation_name](gate) * up))
    )
    z = x + y if block.add_residual else y
    return z if block.norm_first else norm(z)

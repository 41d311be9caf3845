"""Fuses an existing model in place."""

from typing import Any

from torch import nn

from fusedops.nn._bypass import STOCK_CLASS, definer
from fusedops.nn._unfused_calls import forget_unfused, last_call_obstacle
from fusedops.nn.feedforward import FeedForward
from fusedops.nn.gate_attention import GateAttention
from fusedops.nn.transformer import TransformerDecoderLayer, TransformerEncoderLayer
from fusedops.patching import recurrent
from fusedops.patching.classes import blank, change_class, patched_class, rebased
from fusedops.patching.known_blocks import KNOWN_BLOCKS, known_name
from fusedops.patching.report import PatchReport


def patch(model: nn.Module) -> PatchReport:
    """Makes the feed-forward blocks, gated attention and recurrent layers in `model` run on the fused operators.

    Parameters, `state_dict` keys and hooks stay as they are. A block whose children have hooks, adapters or unusual
    weights runs its original code for as long as they do, and so does one on a device where we could fail or be slower.
    Patching twice changes nothing, and gives a current report.
    """
    _check_module("patch", model)
    report = PatchReport({}, {})
    for name, module in model.named_modules():
        if isinstance(module, recurrent.LAYERS):
            obstacle, note = recurrent.patch_layer(module)
            report.notes.update({name: note} if note else {})
        elif isinstance(module, (FeedForward, GateAttention)):
            obstacle = module._obstacle()
        elif known := known_name(type(module)):
            obstacle = _patch_block(module, known)
        else:
            continue
        if obstacle := obstacle or last_call_obstacle(module):
            report.skipped[name] = obstacle
        else:
            report.fused[name] = type(module).__name__
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. Layers that were built from `fusedops.nn` stay."""
    _check_module("unpatch", model)
    for module in model.modules():
        forget_unfused(module)
        recurrent.unpatch_layer(module)
        if stock := getattr(type(module), STOCK_CLASS, None):
            change_class(module, rebased(type(module), patched_class(stock), stock))


def _check_module(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def _patch_block(module: nn.Module, known: str) -> str | None:
    block = KNOWN_BLOCKS[known]
    cls: Any = type(module)
    if not hasattr(cls, STOCK_CLASS) and not issubclass(cls, (TransformerEncoderLayer, TransformerDecoderLayer)):
        # Asked of the class: a wrapper on the instance, such as accelerate's, goes on to call the class's method.
        if definer(blank(cls), block.method) != known:
            return f"{cls.__name__} overrides `{block.method}`"
        change_class(module, patched_class(cls))
    return block.obstacle(module)

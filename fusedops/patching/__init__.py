"""Fuses an existing model in place."""

from typing import Any

from torch import nn

from fusedops.nn._bypass import STOCK_CLASS, definer
from fusedops.nn._unfused_calls import forget_unfused, last_call_obstacle
from fusedops.nn.feedforward import FeedForward
from fusedops.nn.gate_attention import GateAttention
from fusedops.nn.gru import GRU, WAS_TORCH_GRU
from fusedops.nn.transformer import TransformerDecoderLayer, TransformerEncoderLayer
from fusedops.patching.classes import blank, change_class, patched_class, rebased
from fusedops.patching.known_blocks import KNOWN_BLOCKS, known_name
from fusedops.patching.report import PatchReport

_NO_LONGER_A_TORCH_GRU = (
    "no longer an nn.GRU, so whatever looks for that class passes it by, such as quantize_dynamic, an initialiser "
    "or Opacus's validator: call fusedops.unpatch before those"
)


def patch(model: nn.Module) -> PatchReport:
    """Makes the feed-forward blocks, gated attention and GRUs in `model` run on the fused operators.

    Parameters, `state_dict` keys and hooks stay as they are. A block whose children have hooks, adapters or unusual
    weights runs its original code for as long as they do, and so does one on a device where we could fail or be slower.
    Patching twice changes nothing, and gives a current report.
    """
    _check_module("patch", model)
    report = PatchReport({}, {})
    for name, module in model.named_modules():
        if type(module) is nn.GRU:
            change_class(module, GRU)
            vars(module)[WAS_TORCH_GRU] = True
        if WAS_TORCH_GRU in vars(module):
            report.notes[name] = _NO_LONGER_A_TORCH_GRU
        if isinstance(module, (FeedForward, GateAttention, GRU)):
            obstacle = module._obstacle()
        elif isinstance(module, nn.GRU):
            obstacle = f"{type(module).__name__} is a subclass of nn.GRU"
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
        if vars(module).pop(WAS_TORCH_GRU, False):
            change_class(module, rebased(type(module), GRU, nn.GRU))
        elif stock := getattr(type(module), STOCK_CLASS, None):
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

"""Fuses an existing model in place."""

from typing import Any

import torch
from torch import nn

from fusedops.nn._bypass import STOCK_CLASS, definer
from fusedops.nn._unfused_calls import forget_unfused, last_call_obstacle
from fusedops.nn.feedforward import FeedForward
from fusedops.nn.gate_attention import GateAttention
from fusedops.nn.gated_feedforward import GatedFeedForward
from fusedops.nn.transformer import TransformerDecoderLayer, TransformerEncoderLayer
from fusedops.patching import calls, finding, known_blocks, logits, recurrent
from fusedops.patching.classes import PATCH, blank, change_class, patched_class, rebased
from fusedops.patching.registering import registered_block
from fusedops.patching.report import PatchReport

_DROPS_LOGITS = "returns None for its logits when it trains with labels"
_NO_HEAD = "keep_logits=False changes nothing: no module has both a linear head and a cross-entropy loss"


def patch(model: nn.Module, *, keep_logits: bool | None = None) -> PatchReport:
    """Makes `model` run on the fused operators, wherever they compute what its own code does.

    That is its feed-forwards, RMS norms, gated attention and recurrent layers, and its calls of attention, dropout and
    cross-entropy. Parameters, `state_dict` keys and hooks stay as they are. A block whose children have hooks, adapters
    or unusual weights runs its original code for as long as they do, and so does one where we could fail or be slower.
    Patching twice changes nothing, and gives a current report.

    Args:
        keep_logits: False lets a language model that trains with labels fuse its head with its loss, and return None
            for its logits. A model keeps them until told so, and None leaves it as it is.
    """
    _check_module("patch", model)
    if not (keep_logits is None or isinstance(keep_logits, bool)):
        raise TypeError(f"patch: keep_logits must be True, False or None, got {keep_logits!r}")
    report, covered = PatchReport({}, {}), set[nn.Module]()
    for name, module in model.named_modules():
        if isinstance(module, recurrent.LAYERS):
            obstacle, note = recurrent.patch_layer(module)
            report.notes.update({name: note} if note else {})
            _report_block(report, name, module, obstacle)
        elif isinstance(module, (FeedForward, GatedFeedForward, GateAttention)):
            _report_block(report, name, module, module._obstacle())
        elif isinstance(module, (TransformerEncoderLayer, TransformerDecoderLayer)):
            _report_block(report, name, module, finding.block_of(type(module), "forward").obstacle(module))
        elif _can_change_class(module):
            _patch_module(report, name, module, covered)
            _set_keep_logits(report, name, module, keep_logits)
    if keep_logits is False and not any(logits.DROPS_LOGITS in vars(module) for module in model.modules()):
        report.notes[""] = _NO_HEAD
    return report


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`. Layers that were built from `fusedops.nn` stay."""
    _check_module("unpatch", model)
    for module in model.modules():
        forget_unfused(module)
        vars(module).pop(logits.DROPS_LOGITS, None)
        recurrent.unpatch_layer(module)
        if arguments := _patch_of(module):
            change_class(module, rebased(type(module), patched_class(*arguments), arguments[0]))


def _patch_of(module: nn.Module) -> Any:
    """The arguments that made its class, if it is patched."""
    return getattr(type(module), PATCH, None)


def _check_module(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def _can_change_class(module: nn.Module) -> bool:
    """Not where torch has made a class for the one instance, or where the class pickles itself in a way of its own."""
    cls: Any = getattr(type(module), STOCK_CLASS, type(module))
    return not (
        isinstance(module, (torch.jit.ScriptModule, nn.modules.lazy.LazyModuleMixin))
        or ("parametrizations" in module._modules and not _patch_of(module))
        or cls.__reduce_ex__ is not object.__reduce_ex__
        or cls.__reduce__ is not object.__reduce__
        or cls.__module__.startswith("fusedops.")
    )


def _report_block(report: PatchReport, name: str, module: nn.Module, obstacle: str | None) -> None:
    if obstacle := obstacle or last_call_obstacle(module):
        report.skipped[name] = obstacle
    else:
        report.fused[name] = type(module).__name__


def _patch_module(report: PatchReport, name: str, module: nn.Module, covered: set[nn.Module]) -> None:
    stock, blocks_before, attributes_before, layers_before = before = _patch_of(module) or (type(module), (), (), ())
    blocks, refusal = _find_blocks(module, stock, covered)
    blocks = tuple(sorted({*blocks_before, *blocks}))
    attributes = finding.function_attributes(module)
    # The code of a known or registered block is run as it was tried.
    layers = set() if module in covered or known_blocks.known_name(stock) else finding.linear_layers(module, blocks)
    kinds = finding.kinds_of_call(module) | ({calls.LINEAR} if layers else set())
    after = stock, blocks, tuple(sorted({*attributes_before, *attributes})), tuple(sorted({*layers_before, *layers}))
    if (blocks or kinds) and (after != before or not _patch_of(module)):
        try:
            new = patched_class(*after)
        except Exception as error:  # from the class's own `__init_subclass__`
            report.skipped[name] = f"its class takes no subclass: {error}"
            return
        change_class(module, rebased(type(module), patched_class(*before), new) if _patch_of(module) else new)
    if blocks:
        obstacles = [finding.block_of(stock, method).obstacle(module) for method in blocks]
        _report_block(report, name, module, obstacles[0] if all(obstacles) else None)
    elif refusal:
        report.skipped[name] = refusal
    if kinds := _usable(module, kinds - {calls.NORM} if blocks else kinds):
        report.calls[name] = ", ".join(sorted(kinds))


def _find_blocks(module: nn.Module, stock: Any, covered: set[nn.Module]) -> tuple[tuple[str, ...], str | None]:
    """The methods to fuse, or else why there are none. Adds the children that they stand for to `covered`."""
    if registered_block(stock):
        covered.update(module.modules())
        return ("forward",), None
    if known := known_blocks.known_name(stock):
        # Asked of the class: a wrapper on the instance, such as accelerate's, goes on to call the class's method.
        if definer(blank(stock)) != known:
            return (), f"{stock.__name__} overrides `forward`"
        refusal = known_blocks.disagreement(module, known_blocks.KNOWN_BLOCKS[known])
        return () if refusal else ("forward",), refusal
    if module in covered:
        return (), None
    found = finding.recognise(module)
    covered.update(map(module.get_submodule, found.covered))
    return found.methods, found.near_miss


def _usable(module: Any, kinds: set[str]) -> set[str]:
    """Leaves out of the report the calls that cannot be ours, as the module is now."""
    if getattr(getattr(module, "config", None), "_attn_implementation", None) not in (None, "sdpa"):
        kinds = kinds - {calls.ATTENTION}
    weight = next(module.parameters(), None)
    return {kind for kind in kinds if weight is None or not calls.device_keeps_torchs(kind, weight, load=False)}


def _set_keep_logits(report: PatchReport, name: str, module: nn.Module, keep_logits: bool | None) -> None:
    if keep_logits:
        vars(module).pop(logits.DROPS_LOGITS, None)
    elif keep_logits is False and calls.LOSS in finding.kinds_of_call(module) and (head := logits.find_head(module)):
        vars(module)[logits.DROPS_LOGITS] = head
    if logits.DROPS_LOGITS in vars(module):
        obstacle = logits.head_obstacle(module) or last_call_obstacle(module)
        report.notes[name] = f"keeps its logits, because {obstacle}" if obstacle else _DROPS_LOGITS

"""Fuses an existing model in place.

A block is patched by a change of its class, to a subclass of the same name that overrides one method. A method stored
on the instance would instead tie copies and `nn.DataParallel`'s replicas to the first module, in a reference cycle.
"""

import functools
import inspect
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fusedops.nn._bypass import STOCK_CLASS, definer
from fusedops.nn._known_blocks import KNOWN_BLOCKS
from fusedops.nn._tools import refuse_script
from fusedops.nn._unfused_calls import forget_unfused, last_call_obstacle
from fusedops.nn.feedforward import FeedForward
from fusedops.nn.gate_attention import GateAttention
from fusedops.nn.gru import GRU, WAS_TORCH_GRU
from fusedops.nn.transformer import TransformerDecoderLayer, TransformerEncoderLayer

_NO_LONGER_A_TORCH_GRU = (
    "no longer an nn.GRU, so whatever looks for that class passes it by, such as quantize_dynamic, an initialiser "
    "or Opacus's validator: call fusedops.unpatch before those"
)


@dataclass(frozen=True, repr=False)
class PatchReport:
    """What `patch` found, by the names of `model.named_modules()`."""

    fused: dict[str, str]  # the class of each block that runs fused
    skipped: dict[str, str]  # why each other known block does not
    notes: dict[str, str] = field(default_factory=dict)  # what else `patch` changed about a block

    def __repr__(self) -> str:
        if not self.fused and not self.skipped:
            return "fusedops.patch: found no block that it knows"
        lines = [f"fusedops.patch: {len(self.fused)} fused, {len(self.skipped)} skipped"]
        for verdict, blocks in (("fused", self.fused), ("skipped", self.skipped), ("note", self.notes)):
            lines += [f"  {verdict:8}{line}" for line in _summary(blocks)]
        return "\n".join(lines)


def _summary(blocks: dict[str, str]) -> list[str]:
    """One line for all the blocks whose names differ only in their indices."""
    patterns = {name: (re.sub(r"\b\d+\b", "*", name), text) for name, text in blocks.items()}
    counts = Counter(patterns.values())
    lines = (
        f"{pattern} ({counts[pattern, text]}): {text}" if counts[pattern, text] > 1 else f"{name or '(model)'}: {text}"
        for name, (pattern, text) in patterns.items()
    )
    return list(dict.fromkeys(lines))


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
            _change_class(module, GRU)
            vars(module)[WAS_TORCH_GRU] = True
        if WAS_TORCH_GRU in vars(module):
            report.notes[name] = _NO_LONGER_A_TORCH_GRU
        if isinstance(module, (FeedForward, GateAttention, GRU)):
            obstacle = module._obstacle()
        elif isinstance(module, nn.GRU):
            obstacle = f"{type(module).__name__} is a subclass of nn.GRU"
        elif known := _known_name(type(module)):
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
            _change_class(module, _rebased(type(module), GRU, nn.GRU))
        elif stock := getattr(type(module), STOCK_CLASS, None):
            _change_class(module, _rebased(type(module), _patched_class(stock), stock))


def _check_module(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def _known_name(cls: type) -> str | None:
    names = (f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)
    return next((name for name in names if name in KNOWN_BLOCKS), None)


def _patch_block(module: nn.Module, known: str) -> str | None:
    block = KNOWN_BLOCKS[known]
    cls: Any = type(module)
    if not hasattr(cls, STOCK_CLASS) and not issubclass(cls, (TransformerEncoderLayer, TransformerDecoderLayer)):
        # Asked of the class: a wrapper on the instance, such as accelerate's, goes on to call the class's method.
        if definer(_blank(cls), block.method) != known:
            return f"{cls.__name__} overrides `{block.method}`"
        _change_class(module, _patched_class(cls))
    return block.obstacle(module)


@functools.cache
def _patched_class(stock: type) -> type:
    block = KNOWN_BLOCKS[str(_known_name(stock))]
    original = getattr(stock, block.method)

    @functools.wraps(original)
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        return block.run(self, original, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_patched, (stock,), self.__getstate__()

    def prepare_scriptable(self: nn.Module) -> None:
        refuse_script(self, patched=True)

    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__doc__": stock.__doc__}
    methods = {block.method: method, "__reduce_ex__": reduce, "__prepare_scriptable__": prepare_scriptable}
    return type(stock.__name__, (stock,), {**names, **methods, STOCK_CLASS: stock})


def _blank(cls: type) -> Any:
    return object.__new__(cls)


def _new_patched(stock: type) -> nn.Module:
    """Pickles of patched models name this function: it must keep its name, its module and its argument."""
    return _blank(_patched_class(stock))


def _rebased(cls: type, old: type, new: type) -> type:
    """`cls` with `new` for its ancestor `old`. FSDP and parametrizations put classes of their own on top of ours."""
    if cls is old:
        return new
    if not issubclass(cls, old):
        return cls
    return type(cls.__name__, tuple(_rebased(base, old, new) for base in cls.__bases__), dict(vars(cls)))


def _change_class(module: nn.Module, cls: type) -> None:
    old, module.__class__ = type(module), cls
    # A wrapper such as accelerate's keeps the bound method that it wraps on the instance.
    for name, value in list(vars(module).items()):
        if (
            inspect.ismethod(value)
            and value.__self__ is module
            and value.__func__ is getattr(old, value.__name__, None)
        ):
            vars(module)[name] = getattr(cls, value.__name__).__get__(module)

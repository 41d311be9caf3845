"""What `patch` says of a model: which blocks it can fuse, and what has really run."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fusedops.ops.packed.weight import FrozenWeight
from fusedops.patching import calls, recurrent
from fusedops.policy import outcomes
from fusedops.policy.guards import PATCH, is_replaced

_NO_HEAD = "keep_logits=False changes nothing: the model has no linear head"
_NO_STEP = "keep_logits=False has had no effect: the model's own `forward` has not yet been called in training"
_NO_BLOCK = "no method is a whole feed-forward or RMS norm, so only single calls of torch can run on our kernels"
_NO_CALLS = "none yet: run the model, and call `patch` again to see which calls ran on our kernels"


@dataclass(frozen=True, repr=False)
class PatchReport:
    """What `patch` returns. It prints as a summary, and its dicts are keyed by the names of `model.named_modules()`.

    It covers the layers of `fusedops.nn` too. It does not see calls under `torch.compile`.

    Attributes:
        fused: the class name of each block that runs as one operator.
        skipped: why each other block runs its original code, or did so in its last call.
        notes: what became of a model's logits, under `keep_logits=False`, and why `freeze` left a layer dense.
        calls: which of a module's calls to torch have run on our kernels. It is empty until the model has run.
        frozen: the format of each module's packed weights, after `freeze`.
    """

    fused: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    calls: dict[str, str] = field(default_factory=dict)
    frozen: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        lines = [f"fusedops.patch: {len(self.fused)} fused, {len(self.skipped)} skipped"]
        lines += [f"  blocks  {_NO_BLOCK}"] * (not self.fused and not self.skipped)
        lines += [f"  fused   {line}" for line in summary(self.fused)]
        lines += [f"  frozen  {count} modules, in {kind}" for kind, count in Counter(self.frozen.values()).items()]
        lines += [f"  calls   {line}" for line in summary(self.calls) or [_NO_CALLS]]
        lines += [f"  skipped {line}" for line in summary(self.skipped)]
        return "\n".join(lines + [f"  note    {line}" for line in summary(self.notes)])


def report_on(model: nn.Module, wants_head: bool) -> PatchReport:
    report, covered = PatchReport(), set[nn.Module]()
    for name, module in model.named_modules():
        seen, patch = outcomes.of(module), vars(module).get(PATCH)
        obstacles = _obstacles(module, patch)
        # A block inside a fused one is not called.
        if obstacles and (module not in covered or seen.block_ran):
            if obstacle := obstacles[0] if all(obstacles) else outcomes.last_call_obstacle(module):
                report.skipped[name] = obstacle
            else:
                report.fused[name] = type(module).__name__
                covered.update(module.modules() if patch and "forward" in patch.blocks else ())
        if kinds := sorted({kind for kind, obstacle in seen.calls if obstacle is None} - {recurrent.KIND}):
            report.calls[name] = ", ".join(kinds)
        for weight in module._parameters.values():
            if type(weight) is FrozenWeight:
                report.frozen[name] = weight._packing.format
        if patch and patch.head is not None and seen.logits:
            report.notes[name] = seen.logits
    if not report.notes and any(getattr(vars(each).get(PATCH), "head", None) for each in model.modules()):
        report.notes[""] = _NO_STEP
    elif not report.notes and wants_head:
        report.notes[""] = _NO_HEAD
    return report


def _obstacles(module: Any, patch: Any) -> list[str | None]:
    """For each block of the module: why it cannot run fused, or None."""
    if any(base.__module__.startswith("fusedops.nn.") for base in type(module).__mro__):
        return [module._obstacle()]
    if patch is not None and isinstance(module, nn.RNNBase):
        return [recurrent.layer_obstacle(module)]
    blocks = patch.blocks if patch else {}
    # A wrapper that came after `patch` may still call the block, and one that came before does not.
    seen = outcomes.of(module)
    replaced = {name for name in blocks if is_replaced(module, name) and (seen.obstacle or not seen.block_ran)}
    return [
        f"its `{name}` has been replaced" if name in replaced else each.obstacle(module)
        for name, each in blocks.items()
    ]


def summary(texts: dict[str, str]) -> list[str]:
    """One line for all the modules whose names differ only in their indices, and one for all lone layers of a kind."""
    lone = (calls.LINEAR, calls.DROPOUT)
    patterns = {
        name: ("elsewhere" if text in lone else re.sub(r"\b\d+\b", "*", name), text) for name, text in texts.items()
    }
    counts = Counter(patterns.values())
    lines = (
        f"{pattern} ({counts[pattern, text]}): {text}" if counts[pattern, text] > 1 else f"{name or '(model)'}: {text}"
        for name, (pattern, text) in sorted(patterns.items(), key=lambda item: item[1][0] == "elsewhere")
    )
    return list(dict.fromkeys(lines))

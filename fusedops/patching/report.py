"""What `patch` says that it did."""

import re
from collections import Counter
from dataclasses import dataclass, field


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

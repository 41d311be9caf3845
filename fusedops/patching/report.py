"""What `patch` says that it did."""

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class PatchReport:
    """What `patch` found, by the names of `model.named_modules()`."""

    fused: dict[str, str]  # the class of each block that runs fused
    skipped: dict[str, str]  # why each other block does not
    notes: dict[str, str] = field(default_factory=dict)  # what else `patch` changed about a block
    calls: dict[str, str] = field(default_factory=dict)  # which of a module's calls of torch's functions go to ours

    def __repr__(self) -> str:
        if not self.fused and not self.skipped and not self.calls:
            return "fusedops.patch: found no block that it knows"
        lines = [f"fusedops.patch: {len(self.fused)} fused, {len(self.skipped)} skipped"]
        calls = {name: kinds for name, kinds in self.calls.items() if kinds != "dropout"}
        if others := len(self.calls) - len(calls):  # which would take most of the lines
            calls[f"elsewhere ({others})"] = "dropout"
        sections = {"fused": self.fused, "calls": calls, "skipped": self.skipped, "note": self.notes}
        for verdict, blocks in sections.items():
            lines += [f"  {verdict:8}{line}" for line in summary(blocks)]
        return "\n".join(lines)


def summary(blocks: dict[str, str]) -> list[str]:
    """One line for all the blocks whose names differ only in their indices."""
    patterns = {name: (re.sub(r"\b\d+\b", "*", name), text) for name, text in blocks.items()}
    counts = Counter(patterns.values())
    lines = (
        f"{pattern} ({counts[pattern, text]}): {text}" if counts[pattern, text] > 1 else f"{name or '(model)'}: {text}"
        for name, (pattern, text) in patterns.items()
    )
    return list(dict.fromkeys(lines))

"""Drops torch.compile's graphs in this process when an operator in one of them is edited.

A graph holds the build and the rule that it was traced with. Dynamo guards on neither where it reached the operator by
name: through `torch.ops`, a saved program, or another operator's rule.
"""

from collections import defaultdict

from fusedops._torch import drop_compiled_code

# For each qualified name, the revisions that a compiler has seen under it.
_seen: defaultdict[str, set[str]] = defaultdict(set)


def note(name: str, revision: str) -> None:
    _seen[name].add(revision)


def drop_if_stale(name: str, current_revision: str) -> None:
    """Do not hold the registration lock here: a thread that is compiling may be waiting for it."""
    if _seen[name] - {current_revision}:
        _seen.clear()
        drop_compiled_code()

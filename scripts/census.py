"""Trains a small model of each of transformers' language-model families for one step, stock beside patched.

Dropout is on. It fails if a loss, a gradient or the generator's state differs, if a patched model raises, if a call of
attention, the loss or a linear layer is not reached, or if too few families have a fused feed-forward.
Needs the extra `test`, and no network.
"""

import argparse
import contextlib
import json
import sys
import warnings
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import transformers

from tests.patching.families import FAMILIES, KINDS, survey

# The share of the families that must run each kind of operator.
LEAST_SHARES = {"any": 1, "feed-forward": 0.6}


def summarise(rows: list[dict[str, Any]], is_whole: bool) -> bool:
    built = [row for row in rows if "unbuilt" not in row]
    faults = [row for row in built if "fault" in row]
    print(f"transformers {transformers.__version__}: {len(built)} of {len(rows)} families train at this size")
    passed = bool(built) and not faults
    for kind in ("any", *KINDS):
        count = sum(bool(row["ran"]) if kind == "any" else kind in row["ran"] for row in built)
        share, least = count / max(len(built), 1), LEAST_SHARES.get(kind, 0) * is_whole
        print(f"  {kind:14}{count:4}{share:6.0%}{f'  below {least:.0%}' * (share < least)}")
        passed &= share >= least
    print(f"  {len(faults)} differ or raise", *(f"\n    {row['family']}: {row['fault']}" for row in faults))
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types, such as llama (default: all)")
    parser.add_argument(
        "--log", type=Path, metavar="FILE", help="append each result here, and skip those that it holds"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.families if name not in FAMILIES]:
        parser.error(f"transformers {transformers.__version__} has no language model of the type {unknown[0]!r}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")

    lines = options.log.read_text(encoding="utf-8-sig").splitlines() if options.log and options.log.exists() else []
    rows = {row["family"]: row for row in map(json.loads, filter(str.strip, lines))}
    families = options.families or list(FAMILIES)
    with options.log.open("a", encoding="utf-8") if options.log else contextlib.nullcontext() as log:
        for family in families:
            if family not in rows:
                row = rows[family] = {"family": family, **survey(family)}
                print(f"{family:28}{row.get('fault') or row.get('unbuilt') or ', '.join(row['ran'])}", flush=True)
                if log:
                    print(json.dumps(row), file=log, flush=True)
    sys.exit(not summarise([rows[family] for family in families], is_whole=not options.families))


if __name__ == "__main__":
    main()

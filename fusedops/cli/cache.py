"""`python -m fusedops cache`."""

from datetime import datetime
from pathlib import Path

from fusedops.build import cache


def _megabytes(*entries: Path) -> float:
    return sum(file.stat().st_size for entry in entries for file in entry.rglob("*") if file.is_file()) / 1e6


def summary() -> str:
    entries = list(cache.entries())
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {_megabytes(*entries):.1f} MB"


def show() -> None:
    for entry in cache.entries():
        print(
            f"{datetime.fromtimestamp(entry.stat().st_mtime):%Y-%m-%d %H:%M} {_megabytes(entry):7.1f} MB  {entry.name}"
        )
    print(f"{cache.cache_dir()}: {summary()}")


def clear() -> None:
    held = summary()
    cache.clear()
    print(f"{cache.cache_dir()}: removed {held}")

"""Shows how far a build has come, on one line of a terminal that is wiped at the end."""

import shutil
import sys
import time
from contextlib import suppress


class Progress:
    """Silent unless it is wanted and standard error is a terminal."""

    def __init__(self, name: str, wanted: bool = True) -> None:
        self._name = name
        self._started = time.monotonic()
        self._shown = ""
        self._is_visible = False
        with suppress(AttributeError, ValueError):  # the stream may be None, or closed
            self._is_visible = wanted and sys.stderr.isatty()

    def show(self, stage: str) -> None:
        line = f"fusedops: {self._name}, {time.monotonic() - self._started:.0f} s: {stage}"
        self._write(line[: shutil.get_terminal_size().columns - 1])

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *error: object) -> None:
        self._write("")

    def _write(self, line: str) -> None:
        if self._is_visible and line != self._shown:
            with suppress(OSError):
                print(f"\r{line.ljust(len(self._shown))}\r", end="", file=sys.stderr, flush=True)
            self._shown = line

"""Finds the C++ compiler and ninja, without starting either."""

import importlib
import logging
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from fusedops.build.errors import BuildError


def find_compiler() -> Path:
    name = os.environ.get("CXX", "c++")
    if found := shutil.which(name):
        return Path(found)
    advice = (
        "`xcode-select --install`"
        if sys.platform == "darwin"
        else "`apt install g++` (Debian, Ubuntu), `dnf install gcc-c++` (Fedora, RHEL) or `conda install cxx-compiler`"
    )
    raise BuildError(
        f"the C++ compiler `{name}` was not found. Install one with {advice}, or set CXX to the path of one."
    )


def find_ninja() -> Path:
    """pip's ninja is not on PATH in a virtual environment that is not activated."""
    if found := shutil.which("ninja"):
        return Path(found)
    try:
        import ninja
    except ImportError:
        raise BuildError("ninja was not found. Install it with `pip install ninja`.") from None
    return Path(ninja.BIN_DIR) / "ninja"


def cpp_extension() -> Any:
    """torch's module, which is slow to import, and of no use to a warm load."""

    # Beside a toolkit and no GPU it warns on import of a missing CUDA runtime, though the build may be for the CPU.
    def is_relevant(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("No CUDA runtime is found")

    logger = logging.getLogger("torch.utils.cpp_extension")
    logger.addFilter(is_relevant)
    try:
        return importlib.import_module(logger.name)
    finally:
        logger.removeFilter(is_relevant)


def identity(tool: Path) -> str:
    """Changes when the tool is upgraded."""
    status = tool.stat()
    return f"{tool.resolve()}:{status.st_size}:{status.st_mtime_ns}"

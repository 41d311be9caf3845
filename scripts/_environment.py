"""Virtual environments and copies of the checkout, for the checks that install the project."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The first three could bypass the installed kernels. pip is told to compile no bytecode, so Python has to keep its own.
_DROPPED_VARIABLES = ("PYTHONPATH", "VIRTUAL_ENV", "FUSEDOPS_USE_FORMULA", "PYTHONDONTWRITEBYTECODE")


def environment(**overrides: str | Path) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name not in _DROPPED_VARIABLES}
    return kept | {name: str(value) for name, value in overrides.items()}


def run(*command: str | Path, cwd: Path | None = None, **variables: str | Path) -> str:
    """Returns all that the command printed, or shows it and exits if the command fails."""
    process = subprocess.run(
        command, cwd=cwd, env=environment(**variables), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if process.returncode != 0:
        raise SystemExit(f"{process.stdout}\nFAILED: {shlex.join(map(str, command))}")
    return process.stdout


def copy_checkout(destination: Path) -> Path:
    """The working tree, less what git ignores. pip leaves files in the folder that it builds from."""
    listing = subprocess.run(
        ["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, capture_output=True, check=True
    )
    for name in map(os.fsdecode, listing.stdout.split(b"\0")):
        if (ROOT / name).is_file():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, destination / name)
    return destination

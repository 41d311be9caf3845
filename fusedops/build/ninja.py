"""Runs ninja, so that it and its compilers end with the caller, however that ends."""

import os
import re
import selectors
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path

from fusedops._forking import close_in_children, no_fork
from fusedops.build import toolchain
from fusedops.build.errors import BuildError

# Runs its arguments, and stops them once its input closes, as it does even if Python is killed. ninja must get TERM:
# it alone knows the process groups of its compilers. The trap makes the shell wait for it.
_SUPERVISOR = """
exec 3<&0 </dev/null
{ read -r _ <&3; kill -TERM 0; } >/dev/null 2>&1 &
trap : TERM
"$@" 3<&-
status=$?
{ kill -KILL $!; wait; } 2>/dev/null
exit $status
"""


def run(
    folder: Path,
    targets: list[str],
    environment: dict[str, str],
    verbose: bool,
    report: Callable[[int], None],
    meanwhile: Callable[[], None] | None = None,
) -> tuple[bool, str]:
    """Whether `targets` were built, and what the compilers said. `report` is told often how many steps are done.

    `meanwhile` may start compilers too, so under MAX_JOBS it runs first.
    """
    jobs = environment.get("MAX_JOBS", "")
    if meanwhile and jobs.isdigit():
        meanwhile()
    command = [str(toolchain.find_ninja()), "-v", *(["-j", jobs] if jobs.isdigit() else []), *targets]
    with no_fork:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _SUPERVISOR, "sh", *command],
            bufsize=0,
            cwd=folder,
            env=environment | {"NINJA_STATUS": "[%f/%t] "},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        close_in_children(process.stdin)
    log = b""
    try:
        if meanwhile and not jobs.isdigit():
            meanwhile()
        with selectors.PollSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            while True:
                report(len(re.findall(rb"^\[\d+/\d+\] ", log, re.MULTILINE)))
                if not selector.select(timeout=0.5):
                    continue
                if not (output := process.stdout.read(65536)):
                    break
                log += output
                if verbose:
                    os.write(1, output)
        process.wait()
    finally:
        process.communicate()
    return process.returncode == 0, _diagnostics(log.decode(errors="replace"))


def included_files(folder: Path, target: str) -> set[Path]:
    """Everything that the compiler read for that object file."""
    with no_fork:  # a child that inherited the pipe would keep it from ever ending
        listing = subprocess.check_output([toolchain.find_ninja(), "-t", "deps", target], cwd=folder)
    return {(folder / os.fsdecode(line[4:])).resolve() for line in listing.splitlines() if line.startswith(b"    ")}


def quoted(flags: list[str]) -> list[str]:
    """cpp_extension pastes flags into a ninja file, whose commands go through a shell."""
    for flag in flags:
        if "\n" in flag:
            raise BuildError(f"the compiler flag {flag!r} contains a line break")
    return [shlex.quote(flag).replace("$", "$$") for flag in flags]


def _diagnostics(log: str) -> str:
    """The compiler's own words, without ninja's echo of each command line."""
    noise = r"\[\d+/\d+\] |FAILED: |ninja: build|In file included from \S*unit\d|.* -o unit\d"
    return "\n".join(line for line in log.splitlines() if not re.match(noise, line)) or log

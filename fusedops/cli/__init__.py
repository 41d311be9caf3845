"""`python -m fusedops`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from fusedops._version import __version__
from fusedops.build import BuildError
from fusedops.cli import build, cache, compile_commands, doctor, inspect, new, stub


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fusedops", description="Tools for the authors of operators.")
    parser.add_argument("--version", action="version", version=f"fusedops {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    command = add("new", "write an installable op package, with its kernels, their gradients and a test")
    command.add_argument("folder", metavar="NAME", type=Path, help="the folder to make, which also names the op")
    command.add_argument("--language", choices=["python", "cpp"], default="python", help="of the op (default: python)")
    command.set_defaults(run=lambda options: new.run(options.folder, options.language))

    command = add("inspect", "print the ops and signatures of a built library")
    command.add_argument("path", metavar="PATH", type=Path, help="a library, such as `ops.path`")
    command.set_defaults(run=lambda options: inspect.run(options.path))

    command = add("stub", "print a .pyi file for the ops of a package or of a built library")
    command.add_argument("target", metavar="MODULE|PATH", help="a module that holds ops, or a library's file")
    command.set_defaults(run=lambda options: stub.run(options.target))

    command = add("compile-commands", "write ./compile_commands.json, from which editors learn a plugin's flags")
    command.add_argument("sources", nargs="+", metavar="SOURCE", type=Path, help="a .cpp or .cu file")
    command.add_argument("-I", dest="folders", action="append", default=[], metavar="FOLDER", help="for headers")
    command.add_argument("-D", dest="macros", action="append", default=[], metavar="MACRO[=VALUE]", help="to define")
    command.set_defaults(run=lambda options: compile_commands.run(options.sources, options.folders, options.macros))

    command = add("doctor", "report on torch, the compiler, CUDA, the instruction set and the cache, and what to fix")
    command.add_argument(
        "--check", action="store_true", help="also compare each built-in kernel with its formula, and time it"
    )
    command.set_defaults(run=lambda options: doctor.run(check_kernels=options.check))

    command = add("build", "compile the built-in operators now, so that no first call waits for a compiler")
    command.add_argument("operators", nargs="*", metavar="OPERATOR", help="such as feedforward (default: all)")
    command.add_argument("--portable", action="store_true", help="for every instruction set, not just this CPU's best")
    command.set_defaults(run=lambda options: build.run(options.operators, portable=options.portable))

    command = add("cache", "list or clear the cached builds")
    command.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    command.set_defaults(run=lambda options: cache.clear() if options.action == "clear" else cache.show())
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. A command returns False, or raises, if it has failed."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if "run" not in options:
        parser.print_help()
        return 2
    try:
        return 1 if options.run(options) is False else 0
    except (BuildError, OSError, ValueError) as error:
        print(f"fusedops: {error}", file=sys.stderr)
        return 1

"""Refuses a function that ends without its `return`: compilers only warn of one, and a call of it crashes.

-Werror=return-type would also refuse sound code, since gcc gives that warning for a switch over every value of an enum.
"""

import os
import re
import subprocess
from pathlib import Path

from fusedops.build import toolchain
from fusedops.build.errors import BuildError
from fusedops.build.recipe import Recipe

_WARNING = re.compile(r"^(?P<file>.+?):(?P<line>\d+):(?:\d+:)? warning: .*\[-Wreturn-type\]$", re.MULTILINE)
_COMMENT_OR_LITERAL = re.compile(r"""//.*|/\*[\s\S]*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""")


def check_log(name: str, log: str) -> None:
    plain = re.sub(r"\x1b\[[\d;]*[mK]", "", log)
    if faults := [found[0] for found in _WARNING.finditer(plain) if not _ends_in_a_switch(found)]:
        raise BuildError(
            f"{name} has a function that can end without a `return`, which would crash:\n"
            + "\n".join(dict.fromkeys(faults))
            + "\nIf that end cannot be reached, throw there, or add -Wno-return-type to extra_cflags."
        )


def check_sources(recipe: Recipe) -> None:
    """For a build by setuptools, whose log nobody reads. Any other fault is left for that build to report."""
    includes = [f"-I{path}" for path in toolchain.cpp_extension().include_paths()]
    command = [
        str(toolchain.find_compiler()),
        "-std=c++20",
        *includes,
        *recipe.compiler_flags(),
        "-O0",
        "-S",
        "-o",
        "-",
    ]
    for source in recipe.sources:
        if source.suffix != ".cu":
            run = subprocess.run([*command, source], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=False)
            check_log(recipe.name, os.fsdecode(run.stderr))


def _ends_in_a_switch(warning: re.Match[str]) -> bool:
    """The warning stands on the line of the function's closing brace."""
    source = Path(warning["file"])
    if "no return statement" in warning[0] or not source.is_file():
        return False
    lines = source.read_text(encoding="utf-8", errors="replace").split("\n")[: int(warning["line"])]
    code = _COMMENT_OR_LITERAL.sub("", "\n".join(lines)).rpartition("}")[0]
    emptied = 1
    while emptied:
        code, emptied = re.subn(r"\{[^{}]*\}|\([^(){}]*\)", "@", code)
    return re.search(r"\bswitch[\s\\]*@[\s\\]*@[\s\\;]*$", code) is not None

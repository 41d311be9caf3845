"""`python -m fusedops new`: fills in template/shared and one language's folder, where $name is the op's name."""

import shlex
import sys
from pathlib import Path
from string import Template

from fusedops.build.recipe import check_library_name
from fusedops.meta.names import RESERVED_OPS, check_name
from fusedops.runtime.loading.public_op import check_free

TEMPLATE = Path(__file__).parent / "template"
# The package would hide a module that it needs, or clash with a file beside it.
_TAKEN = {*sys.stdlib_module_names, "build", "dist", "filelock", "fusedops", "ninja", "numpy", "pip", "pytest"}
_TAKEN |= {"setup", "setuptools", "sympy", "tests", "torch"}


def run(folder: Path, language: str) -> None:
    name = folder.resolve().name
    check_library_name(name)
    check_name(name, "op", RESERVED_OPS)
    check_free(name, name)
    if name in _TAKEN or name.endswith("_"):
        reason = "is taken by another module" if name in _TAKEN else "ends in an underscore, which pip refuses"
        raise ValueError(f"the name {name!r} {reason}; choose another")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists already, and is not an empty folder")

    for source in sorted([*TEMPLATE.glob("shared/**/*.in"), *TEMPLATE.glob(f"{language}/**/*.in")]):
        within = Path(*source.relative_to(TEMPLATE).parts[1:])
        target = folder / str(within.with_suffix("")).replace("NAME", name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(Template(source.read_text(encoding="utf-8")).substitute(name=name), encoding="utf-8")
        print(f"wrote {target}")
    print(f"\nTest it: cd {shlex.quote(str(folder))} && python -m pytest")

"""Imports point one way, and torch's private names stay in one file."""

import ast
import graphlib
import re
from pathlib import Path

import fusedops

PACKAGE = Path(fusedops.__file__).parent
GROUPS = ["stored", "calling", "autograd", "loading"]
RUNTIME = {f"fusedops.runtime.{path.parent.name}.{path.stem}": path for path in PACKAGE.glob("runtime/*/[!_]*.py")}


def imported_by(path):
    """Dotted names, with those inside functions and those for type checkers."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_runtime_has_no_import_circle():
    assert [path.name for path in PACKAGE.glob("runtime/*.py")] == ["__init__.py"]
    imports = {module: RUNTIME.keys() & imported_by(path) for module, path in RUNTIME.items()}
    graphlib.TopologicalSorter(imports).prepare()
    rank = {module: GROUPS.index(path.parent.name) for module, path in RUNTIME.items()}
    assert [(module, other) for module in imports for other in imports[module] if rank[other] > rank[module]] == []


def private_names_in(path):
    attributes = (
        ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)
    )
    # The namespaces under torch.ops are ours.
    return {name for name in (*imported_by(path), *attributes) if re.match(r"torch(?!\.ops\.)(\.\w+)*\._[^_]", name)}


def test_only_one_file_has_private_names_of_torch():
    assert [path.name for path in PACKAGE.rglob("*.py") if private_names_in(path)] == ["_torch.py"]

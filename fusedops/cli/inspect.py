"""`python -m fusedops inspect`."""

import textwrap
from pathlib import Path

from fusedops.meta.describe import describe
from fusedops.runtime.loading.library import library_name, read_declarations
from fusedops.runtime.stored.binary import open_binary


def run(path: Path) -> None:
    path = path.resolve()
    binary = open_binary(path)
    library = library_name(binary, path)
    sections = [
        f"torch.ops.{library}.{name}\n{textwrap.indent(describe(meta), '  ')}"
        for name, meta in read_declarations(binary, path).items()
    ]
    print("\n\n".join(sections))

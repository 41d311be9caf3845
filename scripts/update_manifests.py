"""Rewrites each operator's manifest from the C++ declarations: python scripts/update_manifests.py [OPERATOR...]"""

import json
import sys
import types
from pathlib import Path

# fusedops/__init__.py registers the manifests, which may be missing or stale: import the package without it.
package = sys.modules["fusedops"] = types.ModuleType("fusedops")
package.__path__ = [str(Path(__file__).resolve().parent.parent / "fusedops")]


def main() -> None:
    from fusedops.build import backends
    from fusedops.meta.parse import parse_library
    from fusedops.ops import _builtin, _sources
    from fusedops.runtime.loading.lazy import manifest_of
    from fusedops.runtime.stored.binary import open_binary

    for name in sys.argv[1:] or _sources.operator_names():
        binary = open_binary(_builtin.library_path(name, backends.default_backend("cpu")))
        parse_library(binary.statements)
        path = _sources.manifest_path(name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(manifest_of(binary), indent=2) + "\n")
        print(f"wrote {path}")


if __name__ == "__main__":
    main()

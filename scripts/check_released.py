"""Checks that what each released commit stored opens with this code: python scripts/check_released.py

Each release is taken from git's history, and builds its own kernels. It stores a plugin, state dicts, pickles, exported
programs and traces, and this code must get the same values and gradients from them.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from _environment import ROOT, environment, run

RELEASES = ("389a9fb", "ce2a271")


def store(commit: str, folder: Path) -> None:
    tree, archive = folder / "tree", folder / "tree.tar"
    if not tree.exists():
        tree.mkdir(parents=True)
        run("git", "archive", "--output", archive, commit, cwd=ROOT)
        run("tar", "-xf", archive, "-C", tree)
    # A release stores with its own program, which knows what it can do. The first had none.
    if not (tree / "tests/released").exists():
        shutil.copytree(ROOT / "tests/released", tree / "tests/released")
    (folder / "partial").mkdir(exist_ok=True)
    run(sys.executable, "-m", "tests.released.store", folder / "partial", cwd=tree, FUSEDOPS_CACHE_DIR=folder / "cache")
    (folder / "partial").rename(folder / "stored")


def opens(folder: Path) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "tests/released/open_stored.py"]
    return subprocess.run(command, cwd=ROOT, env=environment(FUSEDOPS_STORED=folder / "stored")).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commits", nargs="*", default=RELEASES, metavar="COMMIT", help="every release by default")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep what is stored here, and use it next time")
    options = parser.parse_args()
    passed = []
    with tempfile.TemporaryDirectory() as scratch:
        for commit in options.commits:
            folder = Path(options.keep or scratch, commit).resolve()
            if not (folder / "stored").exists():
                print(f"{commit}: building and storing", flush=True)
                store(commit, folder)
            passed.append(opens(folder))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Builds with compilers other than the usual one: python scripts/check_compilers.py [clang|aarch64]

clang    Builds every operator for every back end with clang++, and runs the golden files on the result.
aarch64  Cross-compiles the portable CPU kernels and the CUDA emulator, with warnings as errors. They are not run.

On Debian or Ubuntu: apt install clang g++-aarch64-linux-gnu
"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMPILERS = {"clang": "clang++", "aarch64": "aarch64-linux-gnu-g++"}


def check_clang() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "tests/contract/test_values.py::test_golden_file"]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, "CXX": COMPILERS["clang"]}).returncode == 0


def cross_compile(source: Path) -> bool:
    flags = [
        "-std=c++17",
        "-O3",
        "-Wall",
        "-Werror",
        "-DFUSEDOPS_BACKEND_BASELINE",
        "-Icsrc",
        "-Itests/emulator/include",
    ]
    return subprocess.run([COMPILERS["aarch64"], *flags, "-c", source, "-o", os.devnull], cwd=ROOT).returncode == 0


def check_aarch64() -> bool:
    sources = sorted([*ROOT.glob("csrc/cpu/*/*.cpp"), *ROOT.glob("tests/emulator/src/*.cpp")])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = sum(pool.map(cross_compile, sources))
    print(f"aarch64: {compiled} of {len(sources)} files compiled")
    return compiled == len(sources)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=COMPILERS, help="both by default")
    part = parser.parse_args().part
    checks = {
        name: check for name, check in (("clang", check_clang), ("aarch64", check_aarch64)) if part in (None, name)
    }
    if missing := [COMPILERS[name] for name in checks if not shutil.which(COMPILERS[name])]:
        parser.error(f"{' and '.join(missing)} not found. On Debian or Ubuntu: apt install clang g++-aarch64-linux-gnu")
    passed = [check() for check in checks.values()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Builds with compilers other than the usual one: python scripts/check_compilers.py [clang|aarch64] [--backend NAME]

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
CROSS_COMPILER = "aarch64-linux-gnu-g++"
CROSS_FLAGS = ("-std=c++20", "-O3", "-Wall", "-Werror", "-Icsrc", "-Ifusedops/include")


def check_clang(clang: str, backends: list[str]) -> bool:
    command = [sys.executable, "-m", "pytest", "-qx", "-m", "", "tests/contract/test_values.py::test_golden_file"]
    command += [f"--backend={name}" for name in backends]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, "CXX": clang}).returncode == 0


def cross_compile(source: Path) -> bool:
    command = [CROSS_COMPILER, *CROSS_FLAGS, "-Itests/emulator/include", "-S", str(source), "-o", "-"]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL).returncode == 0


def check_aarch64() -> bool:
    patterns = ("csrc/cpu/*/*.cpp", "fusedops/src/*/*.cpp", "tests/emulator/src/*.cpp")
    found = (path for pattern in patterns for path in ROOT.glob(pattern))
    sources = sorted(path for path in found if b"<torch/" not in path.read_bytes() and path.parent.name != "host")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = sum(pool.map(cross_compile, sources))
    print(f"aarch64: {compiled} of {len(sources)} files compiled")
    return compiled == len(sources)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=("clang", "aarch64"), help="both by default")
    parser.add_argument("--backend", action="append", default=[], help="for clang; all by default; may be repeated")
    parser.add_argument("--clang", default="clang++", metavar="COMMAND", help="such as clang++-14")
    options = parser.parse_args()
    compilers = {"clang": options.clang, "aarch64": CROSS_COMPILER}
    parts = [options.part] if options.part else list(compilers)
    if missing := [compilers[part] for part in parts if not shutil.which(compilers[part])]:
        parser.error(f"{' and '.join(missing)} not found. On Debian or Ubuntu: apt install clang g++-aarch64-linux-gnu")
    passed = [check_clang(options.clang, options.backend) if part == "clang" else check_aarch64() for part in parts]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Checks the kernels' use of memory: python scripts/check_memory.py [sanitizers|leaks] [--backend NAME] [-k WORDS]

sanitizers  Builds the operators with AddressSanitizer and UBSan, for each CPU back end and the CUDA emulator, and runs
            every test of a back end, with many more wrong calls than the ordinary suite makes. Needs gcc on Linux.
leaks       Calls each op 100,000 times, and requires that allocated memory stays flat.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from fusedops.build import cache, toolchain  # noqa: E402
from fusedops.build.backends import runnable_cpu_backends  # noqa: E402

# They come last, and so override the build's own. The emulator's race detector cannot run beside AddressSanitizer.
FLAGS = "-O1 -g1 -fno-sanitize=thread -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


def sanitizer_environment() -> dict[str, str]:
    compiler = toolchain.find_compiler()
    command = f'{shlex.quote(str(compiler))} "$@" {FLAGS}'
    script = f"#!/bin/sh\n# {toolchain.identity(compiler)!r}\nunset LD_PRELOAD\nexec {command}\n"
    wrapper = cache.store_source("sanitizing-g++", "", script)
    wrapper.chmod(0o700)
    # Python is not instrumented, so the runtime must be preloaded, with the C++ library whose `throw` it wraps.
    runtimes = [
        subprocess.run(
            [compiler, f"-print-file-name={name}"], capture_output=True, text=True, check=True
        ).stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {
        "CXX": str(wrapper),
        "LD_PRELOAD": ":".join(runtimes),
        # Python and torch keep memory until they exit, and a wrong call may ask for more than there is.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=8",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


def run_tests(arguments: list[str], environment: dict[str, str]) -> bool:
    # A sanitizer's report would die with the process if pytest captured it.
    command = [sys.executable, "-m", "pytest", "-q", "-m", "", "--capture=sys", *arguments]
    return (
        subprocess.run(command, cwd=ROOT, env={**os.environ, "FUSEDOPS_THOROUGH_TESTS": "1", **environment}).returncode
        == 0
    )


def main() -> int:
    backends = [*(backend.name for backend in runnable_cpu_backends()), "emulated"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=("sanitizers", "leaks"), help="both by default")
    parser.add_argument("--backend", action="append", choices=backends, help="all by default; may be repeated")
    parser.add_argument("-k", dest="words", default="test", help="only the tests that match, as in pytest")
    options = parser.parse_args()
    passed = True
    if options.part != "leaks":
        chosen = [f"--backend={name}" for name in options.backend or backends]
        passed &= run_tests([*chosen, "-m", "on_backend", "-k", options.words], sanitizer_environment())
    if options.part != "sanitizers":
        passed &= run_tests(["tests/safety/test_leaks.py", "-k", options.words], {})
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

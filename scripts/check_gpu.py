"""Checks everything that needs a GPU: python scripts/check_gpu.py [PART...]

Needs a CUDA build of torch, nvcc, compute-sanitizer and the extras `test` and `bench`, but no network. Each part is
stopped before 10 minutes. Parts share the build cache, so run `build` first. `tests` picks every `tests-*`.
"""

import argparse
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from fusedops.build import BuildError, cuda  # noqa: E402

SECONDS_PER_PART = 570
PYTEST = (sys.executable, "-m", "pytest", "-q", "--backend=cuda")
# Sanitized kernels are tens of times slower. These tests reach every kernel and every ragged edge, at small sizes.
SANITIZED_TESTS = (
    "tests/contract/test_values.py::test_error_is_at_most_twice_that_of_torch",
    "tests/contract/test_tensors.py::test_any_strides_and_alignment",
    "tests/contract/test_tensors.py::test_sizes_of_0_and_1",
    *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("tests/ops/*/test_cuda.py")),
    "tests/ops/gate_attention/test_op.py::test_several_blocks_each_way",
)


def find_sanitizer() -> str:
    with contextlib.suppress(BuildError):
        if beside_nvcc := shutil.which("compute-sanitizer", path=cuda.find_home() / "bin"):
            return beside_nvcc
    return "compute-sanitizer"


def all_parts() -> dict[str, tuple[str, ...]]:
    # torch's caching allocator would hide an access past the end of a tensor.
    sanitizer = ("env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", find_sanitizer(), "--error-exitcode=1")
    return {
        "build": (sys.executable, "-m", "fusedops", "doctor", "--check"),
        "tests-contract": (*PYTEST, "-m", "on_backend", "tests/contract"),
        "tests-operators": (*PYTEST, "-m", "on_backend", "--ignore=tests/contract", "--ignore=tests/cuda"),
        "tests-cuda": (*PYTEST, "tests/cuda", "tests/patching/test_on_gpu.py"),
        "tests-sdk": (*PYTEST, "tests/sdk"),
        **{
            f"sanitizer-{tool}": (
                *sanitizer,
                "--tool",
                tool,
                "--kernel-name",
                "kns=fusedops",
                *PYTEST,
                *SANITIZED_TESTS,
            )
            for tool in ("memcheck", "racecheck", "synccheck")
        },
        **{
            f"benchmarks-{name}": (sys.executable, "-m", "benchmarks", "--device=cuda", name)
            for name in ("ffn", "attn", "gru", "lstm")
        },
    }


def run_part(command: tuple[str, ...]) -> str:
    # In a group of its own, so that the compilers that it starts are stopped with it.
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process:
        try:
            status = process.wait(SECONDS_PER_PART)
        except subprocess.TimeoutExpired:
            return "FAILED: out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return "passed" if status == 0 else f"FAILED: exit status {status}"


def main() -> int:
    parts = all_parts()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--list", action="store_true", help="print each part's command, and run nothing")
    options = parser.parse_args()
    if unknown := [start for start in options.parts if not any(name.startswith(start) for name in parts)]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(parts)}")
    chosen = {name: command for name, command in parts.items() if name.startswith(tuple(options.parts) or "")}
    if options.list:
        print(*(f"{name}: {shlex.join(command)}" for name, command in chosen.items()), sep="\n")
        return 0
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. scripts/check_cuda_build.py needs none")
    if any(name.startswith("sanitizer") for name in chosen) and not shutil.which(find_sanitizer()):
        parser.error("compute-sanitizer was not found: install the CUDA toolkit, or run `build tests benchmarks`")

    summary = [f"{torch.cuda.get_device_name()}, torch {torch.__version__}"]
    for name, command in chosen.items():
        print(f"\n=== {name}: {shlex.join(command)}", flush=True)
        started = time.monotonic()
        outcome = run_part(command)
        summary.append(f"{name:<20} {time.monotonic() - started:4.0f} s  {outcome}")
    print("", *summary, sep="\n")
    return 0 if all(line.endswith("passed") for line in summary[1:]) else 1


if __name__ == "__main__":
    sys.exit(main())

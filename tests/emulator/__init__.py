"""Runs the CUDA kernels on the CPU: the host compiler builds the same .cu files against include/ and src/."""

import functools
import hashlib
import os
import subprocess
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
CSRC = HERE.parent.parent / "csrc"
COMPILER = os.environ.get("CXX", "c++")
COMMON_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", f"-I{HERE / 'include'}", f"-I{CSRC}")
KERNEL_FLAGS = ("-fno-strict-aliasing", "-fsanitize=thread")


def _compile(name, inputs, command):
    digest = hashlib.sha256(repr(command).encode() + b"".join(path.read_bytes() for path in sorted(inputs)))
    target = CSRC.parent / "build/emulator" / digest.hexdigest()[:16] / name
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            subprocess.run([*command, "-o", target], check=True)
    return target


@functools.cache
def probe_library():
    inputs = [*HERE.glob("*/*.h"), *HERE.glob("src/*.cpp")]
    runtime = _compile(
        "rt.o", inputs, [COMPILER, *COMMON_FLAGS, "-Wall", "-Wextra", "-r", "-nostdlib", *HERE.glob("src/*.cpp")]
    )
    inputs += [*CSRC.glob("cuda/common/*"), HERE / "probes.cu"]
    kernels = _compile(
        "k.o",
        inputs,
        [COMPILER, *COMMON_FLAGS, *KERNEL_FLAGS, "-Wall", "-Wno-unknown-pragmas", "-c", "-xc++", HERE / "probes.cu"],
    )
    launch = _compile(
        "l.o", inputs, [COMPILER, *COMMON_FLAGS, *KERNEL_FLAGS, "-c", "-xc++", CSRC / "cuda/common/launch.cu"]
    )
    sums = _compile(
        "s.o", inputs, [COMPILER, *COMMON_FLAGS, *KERNEL_FLAGS, "-c", "-xc++", CSRC / "cuda/common/sum_rows.cu"]
    )
    return _compile("probes.so", inputs, [COMPILER, "-shared", "-Wl,-z,defs", runtime, kernels, launch, sums])
